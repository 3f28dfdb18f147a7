"""Written against commit edf2eea, which printed program.txt. Never change either.

python program.py STORIES_260K
"""

import dataclasses
import json
import math
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numba
import numpy as np

import simdrt
from simdrt import lab, ops, simd

STORIES, HERE = sys.argv[1], Path(__file__).parent
COMMAND = [sys.executable, "-m", "simdrt"]


def show(*values):
    print(json.dumps(values, default=lambda array: array.tolist()))


model = simdrt.load(STORIES, threads=2, context=256, no_fuse="qkv,rope", progress=False)
show(model.config.dim, model.config.context_length, model.config.sliding_window, model.n_threads)
done = model.generate("Once upon a time", max_tokens=32, temperature=0)
show(done.text, done.token_ids, done.prompt_ids, done.finish_reason)
done = model.generate([1, 403], steps=40, seed=-1, top_k=9, min_p=0.05, repeat_penalty=1.2)
show(done.text, done.finish_reason)
done = model.generate(max_tokens=3, seed=2, logprobs=2, logit_bias={403: -math.inf}, draft=model)
show([(each.token_id, round(each.logprob, 4), list(each.top)) for each in done.logprobs])
show([(p.text, p.token_id, p.finish_reason) for p in model.stream("One day", seed=1, stop=".")])
show([each.text for each in model.generate_batch(["One", "The cat"], seed=[1, 2], max_tokens=8)])
show([(round(s.logprob, 4), s.token_ids) for s in model.score("Once upon a", [" time", " moon"])])
session = model.session()
show(session.feed(model.tokenizer.encode("The cat </s>"))[:4], model.logits("The")[:, 0])
session.truncate(2)
show(session.token_ids, model.tokenizer.decode(session.token_ids, special=True))
show(model.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}]))
for bad in lambda: model.generate(temperature=-1), lambda: simdrt.load(HERE / "none.bin"):
    try:
        bad()
    except (ValueError, simdrt.SimdrtError) as error:
        show(isinstance(error, ValueError))

for stored in HERE / "model", HERE / "model.gguf":
    show(simdrt.load_tokenizer(stored).encode("a w270 é", bos=True))
    show(simdrt.load(stored, progress=False).generate("a", temperature=0, max_tokens=4).token_ids)

weights, x = np.arange(120).reshape(3, 40) % 7 / 4, np.arange(40, dtype=np.float32) / 8
matrices = [ops.pack(weights, format) for format in ("f32", "q8_0")]
show(ops.fused_matvec(x, *matrices), ops.linear(x[None], matrices[0], bias=x[:3], threads=1))
show(matrices[1].shape, matrices[1].format, matrices[1].unpack()[0, :4])
show(ops.scatter_nd(x[:3], [[2], [0], [2]], x[5:8], mode="add"))


@numba.njit
def dot(a, b):
    total = simd.splat(0.0)
    for i in simd.vectorize(len(a)):
        total = simd.fma(simd.load(a, i), simd.load(b, i), total)
    return simd.reduce_add(total)


show(dot(x, x), simd.WIDTH)
quality = lab.perplexity(
    STORIES, "Once upon a time, there was a cat. " * 9, window=32, progress=False
)
show(round(quality.perplexity, 3), dataclasses.asdict(quality)["n_tokens"])

for flags in "generate -t 0.8 -p 0.9 -s 7 -n 30 -i Lily", "generate -m chat -t 0 --max-tokens 9":
    name, *rest = flags.split()
    ran = subprocess.run([*COMMAND, name, STORIES, *rest], input=b"Hi\n", capture_output=True)
    show(ran.returncode, ran.stdout.decode().split())

with socket.create_server(("127.0.0.1", 0)) as spare:
    port = spare.getsockname()[1]


def post(route, **body):
    headers = {"Content-Type": "application/json", "Authorization": "Bearer key"}
    url, data = f"http://127.0.0.1:{port}/v1/{route}", json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as response:
        answer = json.load(response)
    return answer["choices"][0], answer["usage"]["total_tokens"]


with subprocess.Popen([*COMMAND, "serve", STORIES, f"--port={port}", "--api-key=key"]) as server:
    try:
        while server.poll() is None:
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.05)
        choice, n_tokens = post("completions", prompt="Tom", max_tokens=9, seed=3)
        show(choice["text"], choice["finish_reason"], n_tokens)
        messages = [{"role": "user", "content": "Hi"}]
        choice, n_tokens = post("chat/completions", messages=messages, max_tokens=9, temperature=0)
        show(choice["message"]["role"], choice["message"]["content"].strip(), n_tokens)
    finally:
        server.kill()
