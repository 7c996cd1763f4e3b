"""MkDocs hooks that add the Pygments style sheet, and linked repository files, to the site.

A file outside docs/, such as `../examples/karne.py`, is copied as plain text, so that its link
works both on the site and in the repository.
"""

import re
from pathlib import Path

from mkdocs.structure.files import File
from pygments.formatters import HtmlFormatter

ROOT = Path(__file__).parents[1]
REPOSITORY_LINK = re.compile(r"\]\(\.\./([^)#]+)[^)]*\)")


def on_files(files, config):
    css_rules = HtmlFormatter(style="friendly").get_token_style_defs(".codehilite")
    files.append(File.generated(config, "pygments.css", content="\n".join(css_rules)))
    pages = "\n".join(page.content_string for page in files.documentation_pages())
    for path in set(REPOSITORY_LINK.findall(pages)):
        # The byte order mark tells a browser that the text is UTF-8.
        content = (ROOT / path).read_text("utf-8").encode("utf-8-sig")
        files.append(File.generated(config, f"repository/{path}.txt", content=content))


def on_page_markdown(markdown, **_):
    return REPOSITORY_LINK.sub(r"](repository/\1.txt)", markdown)
