"""The script study for Chinese in its simplified and traditional scripts, on NTREX news.

    python examples/chinese_scripts.py OUTPUT_DIRECTORY NTREX SAE...

NTREX is the directory NTREX-128 of github.com/MicrosoftTranslator/NTREX (Federmann, Kocmi and Xin,
CC BY-SA 4.0). The SAEs must share one model. NTREX's two Chinese files are separate translations,
so they differ in wording as well as script, and they have many characters in common. The report's
tables of tokens show how many.
"""

import sys
from pathlib import Path

import saeml

FILES = {
    "newstest2019-ref.zho-CN.txt": "zh",
    "newstest2019-ref.zho-TW.txt": "zh",
    "newstest2019-src.eng.txt": "en",  # another language, to compare the two scripts with
}


def run(output_directory, ntrex_directory, *saes):
    store = Path(output_directory, "chinese.saedb")
    for name, language in FILES.items():
        saeml.ingest(store, Path(ntrex_directory, name), sae=list(saes), set={"language": language})
    # Nearly every line ends in the same full stop, so whole sentences are compared.
    report_directory = Path(output_directory, "report")
    return saeml.open(store).study("scripts", report_directory, on="line", pool="any")


if __name__ == "__main__":
    print(run(*sys.argv[1:]) if len(sys.argv) > 3 else __doc__)
