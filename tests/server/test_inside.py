"""The Inside tab: its routes, and what a browser draws from them."""

import contextlib
import json
import math
import re
import weakref

import pytest
from playwright.sync_api import expect

import simdrt
from simdrt.graph.fusion import BUILT_IN
from simdrt.lab import live, probes, timing
from simdrt.server.inside import MAX_ANSWER_TOKENS, ROUTES
from simdrt.server.page import FOLDER
from tests.chat.scripted import PLAIN, with_template
from tests.server.browser import PHONE, browser, page, visit  # noqa: F401
from tests.server.helpers import HELLO, error_of, serving, wait_until

# ruff: noqa: F811 (fixtures)

ANSWER, RACE, TIMELINE = "/inside/answer", "/inside/race", "/inside/timeline"
MARKUP = '<img src=x onerror=alert(1)><script>alert(2)</script> [a](http://b/) & é\n\n"end"'
SCHEMA = {
    "type": "object",
    "properties": {"answer": {"enum": ["yes", "no"]}},
    "required": ["answer"],
}


@pytest.fixture(autouse=True)
def fewest_rounds(monkeypatch):
    for name in "CONTEXT_SECONDS", "TIMELINE_SECONDS", "RACE_SECONDS":
        monkeypatch.setattr(live, name, 0)
    monkeypatch.setattr(probes, "STREAMS", [4])


@pytest.fixture(scope="module")
def model(talker):
    return with_template(talker, PLAIN)


@pytest.fixture(scope="module")
def served(model, tiny_path):
    other = simdrt.load(tiny_path, no_fuse=["rope"], threads=3, progress=False)
    with serving(model, {"owner/other": other}) as served:
        yield served


def answer_of(served, path, **fields):
    response = served.ask(path, fields)
    assert response.status == 200, response.text
    return json.loads(response.text)


def test_a_timeline_is_of_the_named_model_and_fusions(served):
    timeline = answer_of(served, TIMELINE, model="owner/other", no_fuse=["norm"])
    setting = [timeline[key] for key in ("model", "no_fuse", "always_off", "n_threads")]
    assert setting == ["owner/other", ["norm"], ["rope"], 3]
    names = [step["name"] for step in timeline["steps"]]
    assert names[:5] == ["embed", "norm", "q + k + v", "rope", "attention"]
    assert {len(step["threads"]) for step in timeline["steps"]} == {3}


def test_a_race_gives_its_samples_in_pairs(served):
    race = answer_of(served, RACE, no_fuse=["all"])
    fused, unfused, gain = race["fused"], race["unfused"], race["gain"]
    ratios = [a / b for a, b in zip(unfused["samples_us"], fused["samples_us"], strict=True)]
    assert min(ratios) <= gain["low"] <= gain["ratio"] <= gain["high"] <= max(ratios)
    assert fused["n_steps"] < unfused["n_steps"] and race["has_same_bits"]


@pytest.mark.parametrize(
    ("path", "fields", "param", "words"),
    [
        (TIMELINE, {"no_fuse": "norm"}, "no_fuse", "a list"),
        (TIMELINE, {"no_fuse": [["norm"]]}, "no_fuse", "a list"),
        (TIMELINE, {"no_fuse": ["nrom"]}, "no_fuse", "unknown fusion"),
        (TIMELINE, {"threads": 1}, "threads", "threads"),
        (RACE, {}, "no_fuse", "that this model uses"),
        (RACE, {"no_fuse": ["rope"], "model": "owner/other"}, "no_fuse", "that this model uses"),
        (ANSWER, {"messages": HELLO, "stream": True}, "stream", "one whole answer"),
        (ANSWER, {"messages": HELLO, "n": 2}, "n", "one whole answer"),
        (ANSWER, {"messages": HELLO, "max_tokens": MAX_ANSWER_TOKENS + 1}, "max_tokens", "1"),
        (ANSWER, {"messages": HELLO, "max_completion_tokens": 9}, "max_completion_tokens", "up to"),
        (ANSWER, {"messages": HELLO, "n_predict": 9}, "n_predict", "up to"),
    ],
)
def test_refusals(served, path, fields, param, words):
    error = error_of(served.ask(path, fields), 400)
    assert error["param"] == param and words in error["message"]


def test_the_routes_need_the_key_and_the_same_site(model):
    with serving(model, api_key="secret") as served:
        for path in *ROUTES, ANSWER:
            error_of(served.ask(path, {}), 401)
            foreign = {"Authorization": "Bearer secret", "Origin": "http://elsewhere.example"}
            error_of(served.ask(path, {}, headers=foreign), 403)


def test_others_get_their_answers_during_a_race_which_ends_with_its_client(served, monkeypatch):
    def chat():
        options = {"seed": 3, "max_tokens": 30, "logprobs": True}
        return answer_of(served, "/v1/chat/completions", messages=HELLO, **options)["choices"]

    expected, engines, make = chat(), weakref.WeakSet(), live._for_one_row
    monkeypatch.setattr(live, "_for_one_row", lambda *args: engines.add(e := make(*args)) or e)
    monkeypatch.setattr(live, "RACE_SECONDS", math.inf)
    with contextlib.closing(served.send(RACE, {"no_fuse": ["all"]})):
        wait_until(lambda: any(each.team._shared_address for each in list(engines)))
        assert chat() == expected
    wait_until(lambda: not engines)
    assert answer_of(served, TIMELINE)["steps"]


def test_an_answer_has_the_librarys_tokens_and_probabilities(served, model):
    options = {"seed": 5, "temperature": 1.5, "max_tokens": 20}
    expected = model.chat(HELLO, logprobs=5, **options)
    answer = answer_of(served, ANSWER, messages=HELLO, **options)
    assert answer["finish_reason"] == expected.finish_reason and len(expected.logprobs) > 5
    for token, entry in zip(answer["tokens"], expected.logprobs, strict=True):
        assert (token["id"], token["probability"]) == (entry.token_id, math.exp(entry.logprob))
        assert [each["id"] for each in token["likeliest"]] == [*entry.top]


def text_from(origin, answer):
    return "".join(t["text"] if t["origin"] == origin else "_" for t in answer["tokens"])


def test_what_a_schema_leaves_no_choice_of_is_forced(served, model, script):
    script.set(model, '{"answer": "no"}')
    format = {"type": "json_schema", "schema": SCHEMA}
    answer = answer_of(served, ANSWER, messages=HELLO, response_format=format)
    assert "".join(token["text"] for token in answer["tokens"]) == '{"answer": "no"}'
    forced = text_from("forced", answer)
    assert "answer" in forced and "no" not in forced and "_o" in forced


def test_what_is_copied_from_the_prompt_is_drafted(model, script, eager):
    script.set(model, "XY abcdefghijklmnop ZW")
    messages = [{"role": "user", "content": "abcdefghijklmnop!"}]
    with serving(eager(model)) as served:
        answer = answer_of(served, ANSWER, messages=messages)
        [generation] = served.valve.added
    drafted = text_from("drafted", answer)
    assert len(drafted) - drafted.count("_") == generation.n_accepted > 5
    assert answer["n_drafted"] > generation.n_accepted
    assert drafted.startswith("____") and drafted.endswith("___")


def test_the_page_describes_every_fusion():
    table = (FOLDER / "inside.js").read_text("utf-8").partition("FUSIONS = {")[2].partition("}")[0]
    assert {*re.findall(r"(\w+): ", table)} == {fusion.name for fusion in BUILT_IN}


@pytest.fixture
def inside(page, served):
    visit(page, served).get_by_role("tab", name="Inside").click()
    expect(page.locator("#n-steps")).to_be_visible()
    return page


def step_names(page):
    return page.locator("#close-up tbody th")


def ask(page):
    page.get_by_role("button", name="Ask", exact=True).click()
    return page.locator("#tokens")


def change(page, path, **fields):
    """Of the real server's next answers."""

    def changed(route):
        route.fulfill(json=route.fetch().json() | fields)

    page.route(f"**{path}", changed)


def test_a_fusions_switch_changes_the_timeline(inside, model):
    n_layers, switch = model.config.n_layers, inside.get_by_role("switch", name="residual")
    fused = ["norm + q + k + v", "rope + attention", "output + residual"]
    fused += ["norm + gate + up + swiglu", "down + residual"]
    inside.get_by_label("The steps of").select_option("layer 1")
    expect(step_names(inside)).to_have_text(fused)
    switch.press("Space")
    unfused = [*fused[:2], "output", "residual", fused[3], "down", "residual"]
    expect(step_names(inside)).to_have_text(unfused)
    expect(inside.locator("#close-up .cell")).to_have_text(unfused)
    expect(inside.locator("#n-steps")).to_have_text(str(7 * n_layers + 2))
    expect(switch).to_be_focused()
    switch.press("Space")
    expect(inside.locator("#n-steps")).to_have_text(str(5 * n_layers + 2))


def test_the_chart_is_drawn_to_scale(inside):
    step = {"name": "down", "kind": "matmul", "part": "layer 0", "start": 0, "stop": 200}
    step |= {"n_bytes": 10**6, "threads": [[0, 200], [50, 100]]}
    change(inside, TIMELINE, steps=[step], read_gbps=10)
    inside.get_by_role("button", name="Measure again").click()
    row = ["200 µs", "100 µs", "50%", "1.00 MB", "38%"]
    expect(inside.locator("#close-up td")).to_have_text(row)
    bars = inside.locator("#close-up path:not(.waiting)")
    boxes = bars.evaluate_all("all => all.map((e) => e.getBBox()).map((b) => [b.x, b.width])")
    assert boxes == [[0, 1000], [250, 250], [0, 500]]


def test_a_race_claims_only_what_is_clear(inside):
    inside.get_by_role("switch", name=re.compile("^norm")).uncheck()
    for ratio, is_clear, is_busy, words in [
        (1.25, True, False, "With norm off, a token takes 25.0% ± 1.0% more time"),
        (0.8, True, False, "20.0% ± 1.0% less time"),
        (1.25, False, False, "no measurable difference"),
        (1.25, True, True, "no verdict"),
    ]:
        gain = {"ratio": ratio, "low": ratio - 0.01, "high": ratio + 0.01, "is_clear": is_clear}
        change(inside, RACE, gain=gain, is_busy=is_busy)
        with inside.expect_request(f"**{RACE}") as request:
            inside.get_by_role("button", name="Race").click()
        assert request.value.post_data_json["no_fuse"] == ["norm"]
        expect(inside.locator("#verdict")).to_contain_text(words)
    expect(inside.locator("#race .dot")).to_have_count(timing.FEWEST_FOR_95)


def test_a_tokens_text_stays_text(inside, model, script):
    script.set(model, MARKUP)
    tokens = ask(inside)
    assert tokens.text_content() == MARKUP
    whole = {"id": 7, "text": MARKUP, "probability": 0.3}
    change(inside, ANSWER, tokens=[whole | {"origin": "forced", "likeliest": [whole]}])
    expect(ask(inside).locator(".forced.shade-2")).to_have_text(MARKUP)
    expect(inside.locator("#token-details code")).to_contain_text("<script>alert(2)</script>")
    expect(inside.locator("#inside :is(img, script, a)")).to_have_count(0)


def test_the_keys_move_among_the_tokens(inside, model, script):
    script.set(model, "wxyz")
    tokens = ask(inside)
    for key, text in ("ArrowLeft", "w"), ("ArrowRight", "x"), ("End", "z"), ("ArrowRight", "z"):
        tokens.press(key)
        expect(tokens.get_by_role("option", selected=True)).to_have_text(text)
        expect(inside.locator("#token-details [aria-current] code")).to_have_text(text)


def test_another_model_is_measured_only_while_the_tab_is_shown(inside):
    requests = []
    inside.on("request", lambda request: requests.append(request.url.endswith(TIMELINE)))
    inside.get_by_role("tab", name="Chat").click()
    inside.locator("#model").select_option("owner/other")
    inside.locator("#model").select_option("owner/tiny")
    inside.locator("#model").select_option("owner/other")
    inside.get_by_role("tab", name="Inside").click()
    expect(inside.locator("#fusions")).to_contain_text("started without rope")
    expect(inside.locator("#whole .thread")).to_have_count(3)
    expect(inside.get_by_role("switch", name=re.compile("^rope"))).to_have_count(0)
    assert sum(requests) == 1


def test_a_failure_replaces_the_old_result_with_its_message(inside):
    inside.get_by_label("JSON schema").fill('{"type": "nothing"}')
    ask(inside)
    expect(inside.locator("#answer").get_by_role("alert")).to_contain_text("nothing")
    inside.route(f"**{TIMELINE}", lambda route: route.abort())
    inside.get_by_role("switch").first.uncheck()
    expect(inside.locator("#timeline").get_by_role("alert")).to_contain_text("does not answer")
    expect(inside.locator("#whole")).to_have_count(0)


def test_nothing_is_wider_than_a_phone(inside, model, script):
    script.set(model, "w" * 150)
    inside.set_viewport_size(PHONE)
    inside.get_by_role("button", name="Race").click()
    expect(inside.locator("#verdict")).to_be_visible()
    expect(ask(inside)).to_be_visible()
    widths = inside.locator("#inside").evaluate("e => [e.scrollWidth, e.clientWidth]")
    assert widths == [PHONE["width"]] * 2
