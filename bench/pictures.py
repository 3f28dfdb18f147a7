"""SmolVLM on varied pictures, against `transformers` in float32: ids, KL and greedy answers.

It takes picture files, or makes ten. `simdrt bench --image` has the speed.
"""

import argparse
import io
import sys
from collections.abc import Iterator

import numpy as np
import torch
import transformers
from common import print_header, print_row
from matplotlib import cbook
from PIL import Image, ImageDraw

import simdrt
from simdrt.chat.pictures import Picture
from simdrt.hub.names import locate

MODEL, QUESTION, N_TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is in this picture?", 16


def made_pictures() -> Iterator[tuple[str, bytes]]:
    def saved(image: Image.Image, format: str = "PNG", **options: object) -> bytes:
        image.save(file := io.BytesIO(), format, **options)
        return file.getvalue()

    def sample(name: str) -> Image.Image:
        return Image.open(cbook.get_sample_data(name, asfileobj=False))

    def sign(size: tuple[int, int], text: str, colour: str) -> Image.Image:
        ImageDraw.Draw(image := Image.new("RGB", size, colour)).text(
            (9, 9), text, "black", font_size=60
        )
        return image

    portrait, (exif := Image.Exif())[0x0112] = sample("grace_hopper.jpg"), 6
    eyes, rng = portrait.crop((0, 130, 512, 250)), np.random.default_rng(0)
    yield "a portrait", saved(portrait, "JPEG")
    yield "a rotated JPEG", saved(eyes.rotate(90, expand=True), "JPEG", exif=exif)
    yield "a transparent logo", saved(sample("logo2.png"))
    yield "16-bit grey", saved(Image.fromarray(np.asarray(eyes.convert("L")) * np.uint16(257)))
    yield "CMYK", saved(sign((700, 130), "Exit on the left", "yellow").convert("CMYK"), "JPEG")
    yield "WebP", saved(sample("Minduka_Present_Blue_Pack.png").resize((128, 60)), "WEBP")
    yield "a tall strip", saved(portrait.crop((200, 0, 330, 600)))
    yield "a line of text", saved(sign((3000, 100), "The 7:45 train to Oslo is late", "white"))
    yield "noise", saved(Image.fromarray(rng.integers(0, 256, (50, 220, 3), np.uint8)))
    yield "4 pixels", saved(Image.new("RGB", (4, 1), "red"), "GIF")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*")
    files = [(name, open(name, "rb").read()) for name in parser.parse_args().files]  # noqa: SIM115
    ours, folder = simdrt.load(MODEL, quantize="f32"), locate(MODEL, progress=False)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    print_header("Picture", "Prompt's tokens", "Same ids", "Largest KL", "Same answer", "Answer")
    is_right = True
    for name, data in files or made_pictures():
        parts = [{"type": "image", "image": data}, {"type": "text", "text": QUESTION}]
        messages, n_all = [{"role": "user", "content": parts}], ours.config.vocab_size
        reply = ours.chat(messages, temperature=0, max_tokens=N_TOKENS, logprobs=n_all)
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[Picture(data).decoded()], return_tensors="pt")
        given = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        done = theirs.generate(**inputs, max_new_tokens=N_TOKENS, **given)
        ids, divergences = inputs["input_ids"][0].tolist(), []
        for entry, logits in zip(reply.logprobs, done.logits, strict=False):
            expected = logits[0].double().log_softmax(-1).numpy()
            divergences.append(np.exp(expected) @ (expected - [*map(entry.top.get, range(n_all))]))
        answer = [t for t in done.sequences[0, len(ids) :].tolist() if t not in ours.end_ids]
        same = ids == reply.prompt_ids, answer == reply.token_ids
        print_row(name, len(ids), same[0], f"{max(divergences):.0e}", same[1], repr(reply.text))
        is_right &= all(same) and max(divergences) < 1e-3
    sys.exit(None if is_right else "they differ")


if __name__ == "__main__":
    main()
