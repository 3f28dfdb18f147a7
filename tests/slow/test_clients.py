"""Other people's clients, with their default settings, against a server on real weights.

All but `openai`, `anthropic` and `ollama` need the `clients` extra, and are skipped without it.
"""

import json

import anthropic
import numpy as np
import pydantic
import pytest

import simdrt
from simdrt.checkpoints.encoders import DEFAULT_ENCODER
from simdrt.generation import options
from simdrt.hub.names import locate
from simdrt.model.encoder import DEFAULT_RERANKER
from tests.server.helpers import serving

GRANITE, SMOLLM2 = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Extract the person: Ann Lee is 41 years old."
MESSAGES = [{"role": "user", "content": TEXT}]


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module", params=[GRANITE, SMOLLM2])
def server(request):
    with serving(
        simdrt.load(request.param, quantize="f32", context=2048, progress=False)
    ) as served:
        served.name = request.param
        yield served


@pytest.fixture(autouse=True)
def same_seeds(monkeypatch):
    """The clients send none."""
    monkeypatch.setattr(options, "random_seed", lambda: 1)


def test_openai(server):
    client, given = server.client, {"model": "any"}
    parsed = client.chat.completions.parse(messages=MESSAGES, response_format=Person, **given)
    assert isinstance(parsed.choices[0].message.parsed, Person)
    assert client.responses.create(input="Say hello.", **given).output_text
    assert isinstance(
        client.responses.parse(input=TEXT, text_format=Person, **given).output_parsed, Person
    )


def test_a_whole_tool_loop(server):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_temperature", "description": "In a city, now.", "parameters": city}
    given = {"tools": [{"type": "function", "function": function}], "seed": 1}
    messages = [{"role": "user", "content": "What is the temperature in Oslo?"}]
    choice = {} if server.name == GRANITE else {"tool_choice": "required"}
    messages.append(asked := server.chat(messages, **given, **choice).choices[0].message)
    assert "city" in json.loads(asked.tool_calls[0].function.arguments)
    messages += [
        {"role": "tool", "tool_call_id": c.id, "content": "17 C"} for c in asked.tool_calls
    ]
    answer = server.chat(messages, **given).choices[0].message
    assert "17" in answer.content if server.name == GRANITE else answer.content or answer.tool_calls


def test_instructor(server):
    client = pytest.importorskip("instructor").from_openai(server.client)
    person = client.chat.completions.create(model="any", messages=MESSAGES, response_model=Person)
    assert isinstance(person, Person)


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
def test_pydantic_ai(server, api, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    agent = pytest.importorskip("pydantic_ai").Agent(f"{api}:any", output_type=Person)
    assert isinstance(agent.run_sync(TEXT).output, Person)


class Weather(pydantic.BaseModel):
    city: str
    celsius: int


@pytest.fixture(scope="module")
def granite():
    with serving(simdrt.load(GRANITE, quantize="q8_0", context=2048, progress=False)) as served:
        yield served


@pytest.fixture
def thermometer(granite, monkeypatch):
    """A tool that notes its calls, in a process whose clients find the server by default."""
    monkeypatch.setenv("OPENAI_BASE_URL", granite.url)
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # it would be sent to OpenAI

    def get_temperature(city: str) -> str:
        """The temperature in a city, now."""
        get_temperature.calls.append(city)
        return "17 C"

    get_temperature.calls = []
    return get_temperature


@pytest.mark.parametrize("api", ["responses", "chat_completions"])
def test_openai_agents_calls_once_and_answers(api, thermometer):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    agents.set_default_openai_api(api)
    agent = agents.Agent("Helper", tools=[agents.function_tool(thermometer)], output_type=Weather)
    answer = agents.Runner.run_sync(agent, "What is the temperature in Oslo?").final_output
    assert (thermometer.calls, answer) == (["Oslo"], Weather(city="Oslo", celsius=17))


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
def test_pydantic_ai_calls_once_and_answers(api, thermometer):
    make = pytest.importorskip("pydantic_ai").Agent
    agent = make(f"{api}:any", tools=[thermometer], output_type=Weather)
    answer = agent.run_sync("What is the temperature in Oslo?").output
    assert (thermometer.calls, answer) == (["Oslo"], Weather(city="Oslo", celsius=17))


OSLO = [{"role": "user", "content": "What is the temperature in Oslo?"}]


def test_ollama(granite, thermometer):
    client = granite.ollama
    asked = client.chat("any", OSLO, tools=[thermometer]).message
    [call] = asked.tool_calls
    result = {"role": "tool", "content": thermometer(**call.function.arguments)}
    messages = [*OSLO, asked, result | {"tool_name": call.function.name}]
    chunks = client.chat("any", messages, tools=[thermometer], stream=True)
    assert "17" in "".join(each.message.content for each in chunks)
    assert thermometer.calls == ["Oslo"]
    answer = client.chat("any", MESSAGES, format=Person.model_json_schema()).message.content
    assert Person.model_validate_json(answer) == Person(name="Ann Lee", age=41)
    [listed] = client.list().models
    assert client.show(listed.model).capabilities == ["completion", "tools", "insert"]


def test_langchains_ollama(granite, thermometer):
    connect = pytest.importorskip("langchain_ollama").ChatOllama
    model = connect(model="any", base_url=granite.url.removesuffix("/v1"))
    assert "Paris" in model.invoke("What is the capital of France?").content
    assert model.with_structured_output(Person).invoke(TEXT) == Person(name="Ann Lee", age=41)
    asked = (model := model.bind_tools([thermometer])).invoke(OSLO)
    [call] = asked.tool_calls
    result = {"role": "tool", "content": thermometer(**call["args"]), "tool_call_id": call["id"]}
    assert "17" in model.invoke([*OSLO, asked, result]).content


def test_anthropics_streamed_tool_loop(granite, thermometer):
    tools = [anthropic.beta_tool(thermometer)]
    runner = granite.anthropic.beta.messages.tool_runner(
        model="any", max_tokens=200, messages=OSLO, tools=tools, stream=True
    )
    asked, answer = (stream.get_final_message() for stream in runner)
    assert (asked.stop_reason, thermometer.calls) == ("tool_use", ["Oslo"])
    assert "17" in answer.content[0].text and answer.stop_reason == "end_turn"


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_suffix(granite):
    before, after = "def area(width, height):\n    return ", "\n\n\nprint(area(2, 3))\n"
    [drawn] = granite.complete(before, suffix=after).choices
    [greedy] = granite.complete(before, suffix=after, temperature=0).choices
    assert "width" in drawn.text and greedy.text.startswith("width * height")


def test_the_same_tokens_in_each_dialect(granite):
    granite.valve.added.clear()
    question = [{"role": "user", "content": "Write a line about the sea."}]
    texts = {
        granite.chat(question, max_tokens=40).choices[0].message.content,
        granite.client.responses.create(input=question, max_output_tokens=40).output_text,
        granite.ollama.chat("any", question, options={"num_predict": 40}).message.content,
        granite.anthropic.messages.create(model="any", messages=question, max_tokens=40)
        .content[0]
        .text,
    }
    assert len(texts) == len({tuple(each.tokens) for each in granite.valve.added}) == 1


def test_ollamas_and_coheres_encoders(tiny):
    names = {"minilm": DEFAULT_ENCODER, "cross": DEFAULT_RERANKER}
    encoders = {id: simdrt.load_encoder(name, progress=False) for id, name in names.items()}
    texts = ["Oslo is in Norway.", "Bees make honey."]
    with serving(tiny, encoders) as served:
        url, expected = served.url.removesuffix("/v1"), encoders["minilm"].embed(texts)
        assert np.allclose(served.ollama.embed("minilm", texts).embeddings, expected, atol=1e-7)
        langchain = pytest.importorskip("langchain_ollama").OllamaEmbeddings
        vectors = langchain(model="minilm", base_url=url).embed_documents(texts)
        assert np.allclose(vectors, expected, atol=1e-7)
        cohere = pytest.importorskip("cohere").ClientV2("none", base_url=url)
        best, worst = cohere.rerank(model="any", query="Who makes honey?", documents=texts).results
        assert best.index == 1 and 0 < worst.relevance_score < 0.5 < best.relevance_score < 1


@pytest.mark.parametrize("method", [{}, {"method": "function_calling"}])
def test_langchain(server, method):
    connect = pytest.importorskip("langchain_openai").ChatOpenAI
    model = connect(model="any", base_url=server.url, api_key="none")
    assert isinstance(model.with_structured_output(Person, **method).invoke(TEXT), Person)


def test_langchains_embeddings(tiny):
    """By default it sends tiktoken's ids, for which it must download a vocabulary."""
    connect = pytest.importorskip("langchain_openai").OpenAIEmbeddings
    encoder, texts = simdrt.load_encoder(progress=False), ["Bees make honey.", TEXT, "東京"]
    with serving(tiny, {"minilm": encoder}) as served:
        client = connect(base_url=served.url, api_key="none", check_embedding_ctx_length=False)
        assert client.embed_documents(texts) == encoder.embed(texts).tolist()
        assert client.embed_query(TEXT) == encoder.embed(TEXT).tolist()
        try:
            pytest.importorskip("tiktoken").get_encoding("cl100k_base")
        except OSError:
            pytest.skip("tiktoken cannot download its vocabulary")
        client = connect(base_url=served.url, api_key="none")
        assert client.embed_documents(texts) == encoder.embed(texts).tolist()


QUESTIONS = [
    ("What is the capital of France?", "Paris", "Rome", "New York"),
    ("What do bees make?", "honey", "steel beams", "milk"),
    ("What is 2 + 2?", "4", "22", "five"),
    ("Which is the largest planet?", "Jupiter", "Mars", "the Moon"),
    ("In which city is the Sagrada Família?", "Barcelona", "São Paulo", "Zürich"),
    ("What colour is a ripe banana?", "Yellow.", "Blue.", "It is purple."),
]


def test_lm_eval_scores_as_its_own_back_end_does(server, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    rows = [json.dumps({"question": q, "choices": choices}) for q, *choices in QUESTIONS]
    (tmp_path / "quiz.jsonl").write_text("\n".join(rows))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "quiz.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    folder = str(locate(server.name, progress=False))

    def scores(back_end, **settings):
        run = lm_eval.simple_evaluate(back_end, settings, tasks=[dict(task)], device="cpu")
        each = [score for sample in run["samples"]["quiz"] for score in sample["filtered_resps"]]
        return run["results"]["quiz"], *zip(*each, strict=True)

    ours = scores("local-completions", model="any", base_url=f"{server.url}/completions")
    theirs = scores("hf", pretrained=folder, dtype="float32")
    print(ours[0], max(abs(a - b) for a, b in zip(ours[1], theirs[1], strict=True)))
    assert ours[0] == theirs[0] and ours[2] == theirs[2]
    assert ours[1] == pytest.approx(theirs[1], abs=1e-3)
