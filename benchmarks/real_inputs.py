"""Sentences, photographs and speech, as the inputs of pretrained models.

Each function gives two sets that have no sentence or photograph in common.
"""

import io
import subprocess
import wave
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import transformers
from subjects import Inputs

SAMPLES = 24
_SENTENCES = """\
The ferry left an hour late because of the fog.
The tenants complained about the damp in the cellar.
Interest rates rose for the third time this year.
An otter slid down the bank and vanished.
Please restart the router before you call us again.
Check the oil before you set off for the coast.
Bread needs time, warmth and very little else.
Her lecture on glaciers drew a large crowd.
The bridge will be closed to lorries until March.
The striker was sent off just before half time.
We could see Jupiter's moons through the small telescope.
Copper prices slipped after the mine reopened.
Snow is expected above eight hundred metres tonight.
We painted the fence and then it rained.
The compiler warns about the unused variable.
The surgeon explained every step of the operation.
Wolves have returned to the valley after a century.
A comet will be visible shortly before dawn.
The museum bought three drawings at the auction.
The council plans to plant five thousand trees.
Nobody told the driver that the road was flooded.
This query is slow because the index is missing.
My grandfather repaired clocks for a living.
Pickled herring is not to everyone's taste.
Fry the onions slowly until they turn golden.
The choir sang in Latin and then in Welsh.
Bees find their way home by the position of the sun.
Trains to the airport run every twelve minutes.
He ran the marathon in just under three hours.
His apology came three years too late.
A backup is only useful if you can restore it.
Termites had eaten through most of the beams.
Could you turn the music down a little?
The witness could not remember the colour of the van.
Two of the engines were replaced during the winter.
Whisk the egg whites until they form soft peaks.
The shop on the corner sells nothing but cheese.
Unemployment is lowest in the northern provinces.
She painted the kitchen a pale shade of green.
Did anyone feed the goldfish while we were away?
At low tide you can walk out to the island.
The manuscript was found behind a monastery wall.
My cat sleeps on the keyboard whenever I work.
Strong winds kept the fishing boats in the harbour.
The orchestra is looking for a new conductor.
She teaches chemistry to adults in the evenings.
We camped beside a lake and woke to the sound of geese.
The update fixes a crash in the camera app.
""".splitlines()
_PHOTOGRAPHS = {
    "skimage/data": (
        "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png coins.png "
        "brick.png hubble_deep_field.jpg retina.jpg grass.png gravel.png ihc.png clock_motion.png"
    ),
    "sklearn/datasets/images": "china.jpg flower.jpg",
}
_VOICES = ("en-gb", "en-us", "en-gb-scotland", "en-us+f3", "en-gb+f2", "en-029")
_SAMPLE_RATE = 16_000
Sets = tuple[list[Inputs], list[Inputs]]


def _passages() -> list[list[str]]:
    random = np.random.default_rng(0)
    return [
        [" ".join(random.choice(half, random.integers(1, 10), False)) for _ in range(SAMPLES)]
        for half in (_SENTENCES[::2], _SENTENCES[1::2])
    ]


def sentences(model: str, length: int) -> Sets:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def tokens(text: str) -> Inputs:
        found = tokenizer(text, padding="max_length", max_length=length, return_tensors="np")
        return {name: found[name] for name in ("input_ids", "attention_mask", "token_type_ids")}

    first, second = ([tokens(text) for text in half] for half in _passages())
    return first, second


def texts(model: str, length: int) -> Sets:
    """Each sample is `length` tokens of sentences, with no padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    random = np.random.default_rng(0)

    def tokens(sentences: Sequence[str]) -> Inputs:
        ids = tokenizer(" ".join(random.permutation(sentences)), return_tensors="np").input_ids
        return {"x": ids[:, :length]}

    first, second = (
        [tokens(half) for _ in range(SAMPLES)] for half in (_SENTENCES[::2], _SENTENCES[1::2])
    )
    return first, second


def photographs(
    mean: Sequence[float], deviation: Sequence[float], size: tuple[int, int] = (224, 224)
) -> Sets:
    """Each sample is a random square of a photograph, at this width and height."""
    from PIL import Image

    paths = [
        Path(find_spec(folder.partition("/")[0]).origin).parents[1] / folder / name
        for folder, names in _PHOTOGRAPHS.items()
        for name in names.split()
    ]
    random = np.random.default_rng(0)

    def square(path: Path) -> Inputs:
        image = Image.open(path).convert("RGB")
        side = int(min(image.size) * random.uniform(0.6, 1))
        left, top = (random.integers(whole - side + 1) for whole in image.size)
        image = image.resize(size, box=(left, top, left + side, top + side))
        pixels = (np.asarray(image) / 255 - mean) / deviation
        return {"x": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)}

    first, second = (
        [square(half[number * len(half) // SAMPLES]) for number in range(SAMPLES)]
        for half in (paths[::2], paths[1::2])
    )
    return first, second


def speech(model: str) -> Sets:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(model)

    def spoken(number: int, text: str) -> Inputs:
        command = ["espeak-ng", "--stdout", "-v", _VOICES[number % len(_VOICES)], text]
        with wave.open(io.BytesIO(subprocess.check_output(command))) as file:
            sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
            count = len(sound) * _SAMPLE_RATE // file.getframerate()
        sound = np.fft.irfft(np.fft.rfft(sound), count) * count / len(sound)
        features = extractor(sound, sampling_rate=_SAMPLE_RATE, return_tensors="np")
        return {"x": features.input_features.astype(np.float32)}

    first, second = ([spoken(*each) for each in enumerate(half)] for half in _passages())
    return first, second
