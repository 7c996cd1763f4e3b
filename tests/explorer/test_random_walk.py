"""Seeded random walks over the explorer's controls, with delayed responses and a second writer."""

import random
import re
import shlex
from itertools import pairwise

import pytest

from explorer_pages import (
    assert_panels_match_cli,
    delay_responses,
    get_url_params,
    go_back,
    read_labels,
    wait_until_loaded,
)

pytestmark = pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")

# Valid inputs by control name. Formatting one with the step number makes it unique.
TEXTS = {
    "where": ["stars > 1 AND {0} = {0}", "author < 20 AND {0} = {0}"],
    "left": ["side = 'a' AND {0} = {0}"],
    "right": ["side = 'b' AND {0} = {0}"],
    "on": ["item"],
    "covariate": ["by_length"],
    "cluster": ["author"],
    "q": ["SELECT {0} AS n, count(*) AS total FROM sentences"],
    "label": ["typed {0}"],
    "add_to_set": ["set {0}"],
    "name": ["findings {0}"],
}
# These slots show all rows of their first command, and those in the second list use the filter.
UNFILTERED_SLOTS = ["active-features", "pair-overlap", "sql-result"]
FILTERED_SLOTS = [
    *("saes", "features", "statistics", "split", "top-tokens", "cooccurrences", "similar"),
    *("overlap", "differences", "shared", "pairs", "matches", "focus", "ranked-texts"),
]
START_PAGES = [
    ("feature", {"feature": 5}),
    ("compare", {"left": "side = 'a'", "right": "side = 'b'"}),
    ("sql", {"q": "SELECT count(*) AS n FROM sentences"}),
]
READ_CONTROLS = """controls => controls.map(control => ({
    id: control.id, name: control.name, value: control.value, isVisible: control.checkVisibility(),
    key: control.dataset.draftKey ?? `${location.pathname}/${control.name}`,
}))"""


class RandomWalk:
    """Each typed text must stay in its control until the URL or the store holds it."""

    def __init__(self, page, store, writer, run_cli, seed):
        self.page, self.store, self.writer, self.run_cli = page, store, writer, run_cli
        self.random, self.step, self.history_length = random.Random(seed), 1000 * seed, 0
        self.drafts = {}  # (control name, text) by the control's key
        self.checked_panels = set()

    def read_controls(self):
        selector = "#app :is(input, textarea)[id]:not([type=checkbox])"
        return self.page.locator(selector).evaluate_all(READ_CONTROLS)

    def choose_element(self, selector):
        elements = self.page.locator(selector).locator("visible=true")
        return elements.nth(self.random.randrange(count)) if (count := elements.count()) else None

    def type_text(self):
        controls = [control for control in self.read_controls() if control["isVisible"]]
        if controls := [control for control in controls if control["name"] in TEXTS]:
            control = self.random.choice(controls)
            text = self.random.choice(TEXTS[control["name"]]).format(self.step)
            self.page.fill(f"#{control['id']}", text)
            self.drafts[control["key"]] = control["name"], text

    def submit_text(self):
        self.type_text()
        self.page.keyboard.press(
            "Control+Enter" if self.page.locator("textarea:focus").count() else "Enter"
        )

    def open_page(self):
        selector = "nav[aria-label=Pages] a:not([href*='/try']), main a.id[data-target]"
        if link := self.choose_element(self.random.choice(selector.split(", "))):
            link.click()

    def click_control(self):
        controls = (
            "[data-table-params], .stepper [data-params], .tabs a, .heatmap-text a, [data-set]"
        )
        if control := self.choose_element(f"main :is({controls})"):
            control.click()

    def select_option(self):
        if select := self.choose_element("select"):
            select.select_option(index=self.random.randrange(select.locator("option").count()))

    def go_back(self):
        if self.page.evaluate("navigation.currentEntry.index") > self.history_length:
            go_back(self.page)

    def type_during_navigation(self):
        with delay_responses(self.page, re.compile(r"\?|/edit")):
            self.click_control()
            self.type_text()

    def append_sentence(self):
        """Commit in another process. Then submit the filter, which must recompute every panel."""
        row = {"text": f"new{self.step}", "stars": 3, "author": 1}
        arguments = {"sentences": [row], "activations": [[[1.0] * 32]], "tokens": [[row["text"]]]}
        self.writer.call(self.store, "append", **arguments, sae="base", model="base-model", layer=0)
        self.page.press("#where", "Enter")

    def assert_input_is_kept(self):
        params, controls = get_url_params(self.page), {c["key"]: c for c in self.read_controls()}
        for key, (name, text) in list(self.drafts.items()):
            if key in controls:
                assert controls[key]["value"] == text or self.is_stored(key, name, text), key
            if params.get(name) == text or self.is_stored(key, name, text):
                del self.drafts[key]
            else:  # only the feature in the heading may have an unsaved label
                assert key in controls or not key.startswith("label/"), key

    def is_stored(self, key, name, text):
        if key.startswith("label/"):
            _, feature, sae = key.split("/")
            return read_labels(self.store, int(feature), sae).get("user") == text
        is_set_name = name in ("add_to_set", "name")
        return is_set_name and text in [row["name"] for row in self.store.refresh().sets()]

    def assert_figures_match_commands(self):
        page, where = self.page, get_url_params(self.page).get("where")
        assert "Traceback" not in (text := page.inner_text("main")) and "traceback" not in text
        slots = page.locator(".slot[id]:not([data-stale]):has([data-column])").evaluate_all(
            "slots => slots.map(slot => [slot.id, slot.dataset.commit, slot.textContent])"
        )
        for slot, commit, content in slots:
            if slot in FILTERED_SLOTS:
                command = page.locator(f"#{slot} > .snippets pre").first.text_content()
                words = shlex.split(command.split("\nsaedb ")[0])
                assert dict(pairwise(words)).get("--where") == where, slot
            if (
                slot in FILTERED_SLOTS + UNFILTERED_SLOTS
                and (commit, content) not in self.checked_panels
            ):
                assert_panels_match_cli(page, self.run_cli, slot, allows_errors=True)
                self.checked_panels.add((commit, content))

    def run(self, step_count):
        self.history_length = self.page.evaluate("navigation.currentEntry.index")
        actions = [self.submit_text, self.select_option, self.go_back, self.append_sentence]
        actions += [self.type_text, self.type_during_navigation, self.open_page] * 2
        actions += [self.click_control] * 2
        self.assert_figures_match_commands()
        for _ in range(step_count):
            self.step += 1
            (action := self.random.choice(actions))()
            wait_until_loaded(self.page)
            print(self.step, action.__name__, self.page.url)  # shown if the test fails
            self.assert_input_is_kept()
            self.assert_figures_match_commands()


@pytest.mark.parametrize(
    ("seed", "step_count"),
    [
        *((seed, 8) for seed in range(3)),
        *(pytest.param(seed, 60, marks=pytest.mark.exhaustive) for seed in range(3, 9)),
    ],
)
def test_random_walk_keeps_input_and_matches_commands(
    labelled_page, labelled_store, writer, run_cli, seed, step_count
):
    name, params = START_PAGES[seed % len(START_PAGES)]
    labelled_page.open_page(name, **params)
    walk = RandomWalk(labelled_page, labelled_store, writer, run_cli, seed)
    walk.run(step_count)
    assert walk.checked_panels
