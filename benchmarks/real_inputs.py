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
She planted tomatoes along the southern wall.
Interest rates rose for the third time this year.
A heron stood in the shallows, waiting for fish.
Please restart the router before you call us again.
The goalkeeper saved two penalties in the final.
Bread needs time, warmth and very little else.
His second novel sold better abroad than at home.
The bridge will be closed to lorries until March.
Most of the patients recovered within a week.
We could see Jupiter's moons through the small telescope.
The committee postponed its vote on the new school.
Snow is expected above eight hundred metres tonight.
I left my umbrella on the train again.
The compiler warns about the unused variable.
They rehearsed the last movement until midnight.
Wolves have returned to the valley after a century.
Your parcel should arrive on Thursday morning.
The museum bought three drawings at the auction.
Salt lowers the temperature at which water freezes.
Nobody told the driver that the road was flooded.
Rents in the old town have doubled in ten years.
My grandfather repaired clocks for a living.
The battery lasts about nine hours with the screen dimmed.
Fry the onions slowly until they turn golden.
The judge dismissed the case for lack of evidence.
Bees find their way home by the position of the sun.
Our flight to Lisbon was cancelled without warning.
He ran the marathon in just under three hours.
The library now lends tools as well as books.
A backup is only useful if you can restore it.
Farmers fear that the drought will ruin the barley.
Could you turn the music down a little?
The volcano last erupted in the seventeenth century.
Two of the engines were replaced during the winter.
Children learn languages faster than their parents do.
The shop on the corner sells nothing but cheese.
Exports of steel fell sharply in the autumn.
She painted the kitchen a pale shade of green.
The vaccine has to be kept in a refrigerator.
At low tide you can walk out to the island.
The election was decided by fewer than a hundred votes.
My cat sleeps on the keyboard whenever I work.
Lightning struck the church tower twice that summer.
The orchestra is looking for a new conductor.
Passwords should never be sent by email.
We camped beside a lake and woke to the sound of geese.
The exam covers everything from the first six chapters.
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
