"""A real server on loopback, in a thread, whose forward passes a test can hold back."""

import contextlib
import copy
import functools
import http.client
import json
import math
import threading
import time
from dataclasses import replace

import openai

from simdrt.model.inventory import Downloaded
from simdrt.server import models
from simdrt.server.app import App
from simdrt.server.listener import POLL_SECONDS, Server, base_url, listen
from simdrt.server.residency import Residency
from simdrt.server.worker import Lane, Worker

PATIENCE = 120  # seconds; it only turns a hang into a failure
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"1": -100, "2": -100}  # a logit_bias against the tiny model's end tokens


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def client_of(url, api_key="none"):
    return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=PATIENCE)


class Valve:
    """Stands between the worker and a scheduler. Only `n_allowed` more passes run."""

    def __init__(self, scheduler):
        self._scheduler, self.n_allowed, self.error = scheduler, float("inf"), None
        self.added, self.most_in_a_pass = [], 0
        self.cancel, self.free_kept_caches = scheduler.cancel, scheduler.free_kept_caches
        self.limit_memory = scheduler.limit_memory

    def __len__(self):
        return len(self._scheduler)

    def add(self, generation):
        self._scheduler.add(generation)
        self.added.append(generation)

    def step(self):
        if self.error:
            raise self.error
        if not self.n_allowed:
            time.sleep(0.001)
            return []
        self.n_allowed -= 1
        advanced = self._scheduler.step()
        self.most_in_a_pass = max(self.most_in_a_pass, len(advanced))
        return advanced

    def open(self):
        self.n_allowed = float("inf")


class WithValves(Worker):
    def _set_lanes(self, budgets):
        lanes = {model: self._lanes.get(model) or Lane(model) for model in budgets}
        for lane in lanes.values():
            if not isinstance(lane.scheduler, Valve):
                lane.scheduler = Valve(lane.scheduler)
        self._lanes = lanes
        super()._set_lanes(budgets)


class Served:
    def __init__(self, uvicorn, worker, listener):
        self.uvicorn, self.worker, self.address = uvicorn, worker, listener.getsockname()
        self.url = base_url(listener)
        self.client, self.closing = client_of(self.url), contextlib.ExitStack()

    @property
    def valve(self):
        """The first model's."""
        wait_until(lambda: self.worker._lanes)
        return next(iter(self.worker._lanes.values())).scheduler

    @property
    def stays(self):
        return self.uvicorn.config.app.app.residency.loaded.values()

    @functools.cached_property
    def ollama(self):
        import ollama

        return self.closing.enter_context(ollama.Client(self.url.removesuffix("/v1")))

    @functools.cached_property
    def anthropic(self):
        import anthropic

        client = anthropic.Anthropic(base_url=self.url.removesuffix("/v1"), api_key="none")
        return self.closing.enter_context(client.with_options(max_retries=0))

    def complete(self, prompt="Once", **fields):
        return self.client.completions.create(model="tiny", prompt=prompt, **fields)

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model="tiny", messages=messages, **fields)

    def send(self, path, body=None, method="POST", headers=None):
        """The connection, with the answer not yet read."""
        connection = http.client.HTTPConnection(*self.address, timeout=PATIENCE)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, body, headers or {})
        return connection

    def ask(self, *args, **options):
        """The response, with its body read into `text`."""
        with contextlib.closing(self.send(*args, **options)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response


class Clock:
    """A server's, which a test moves on instead of waiting. It must never be put back."""

    def __init__(self, served):
        wait_until(lambda: served.uvicorn.started)
        self.skipped, self._loop = 0, served.uvicorn.servers[0].get_loop()
        now = self._loop.time
        self._loop.time = lambda: now() + self.skipped

    def skip_until(self, condition, step):
        def skip_and_look():
            self.skipped += step
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(lambda: None)  # so that it sees the time
            return condition()

        wait_until(skip_and_look)


class InMemory(models.Served):
    """A model that the test has loaded."""

    def __init__(self, model, id, flags):
        spec, self.model = model.spec, model
        facts = Downloaded.of(id, spec.source)
        facts = replace(facts, context_length=model.engine.config.context_length)
        super().__init__(facts, spec.options, flags)

    def resolve(self):
        vars(spec := copy.copy(self.model.spec))["tokenizer"] = self.model.tokenizer
        return spec

    def load(self, spec):
        return self.model


@contextlib.contextmanager
def serving(model, others=None, keep_alive=math.inf, max_bytes=math.inf, **settings):
    """`model` may be `Models`. `others` are by id. `settings` are the app's, or are options."""
    access = {name: settings.pop(name) for name in ("api_key", "cors", "hosts") if name in settings}
    if not isinstance(offered := model, models.Models):
        by_id = {"owner/tiny": model, **(others or {})}
        offered = models.Models([InMemory(each, id, settings) for id, each in by_id.items()])
    with listen("127.0.0.1", 0) as listener, WithValves() as worker:
        app = App(offered, worker, Residency(worker, keep_alive, max_bytes), **access)
        server = Server(app, listener)
        served = Served(server, worker, listener)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with served.client, served.closing:
                yield served
        finally:
            clock = Clock(served)
            server.should_exit = server.force_exit = True
            clock.skip_until(lambda: not thread.is_alive(), POLL_SECONDS)


def error_of(response, status):
    """Checks that it is OpenAI's error body."""
    assert response.status == status, response.text
    assert response.getheader("content-type") == "application/json"
    error = json.loads(response.text)["error"]
    assert error.keys() == {"message", "type", "param", "code"} and error["message"]
    return error
