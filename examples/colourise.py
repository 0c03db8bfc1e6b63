"""Trains a small network to colourise photos, and gets every result back out of its log.

    python examples/colourise.py [PHOTO_DIR] [--output DIR] [--steps N]

Needs optax, and scikit-image for the default photos. summarystore's share of the work is the
calls on `writer` in `train_step` and `colourise_step`, and `ss.extract` in `main`.
"""

import argparse
import functools
import hashlib
import json
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import PIL.Image
import PIL.ImageOps

import summarystore as ss

SIDE = 192  # Photos are cropped and scaled to squares of this side.
PATCH = 48  # Training sees patches of this side.
BATCH = 8
MAX_TRAINING_PHOTOS = 256
CHANNELS = (1, 24, 24, 24, 24, 3)
LUMA = np.array([0.299, 0.587, 0.114], np.float32)

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
SAMPLE_PHOTOS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "motorcycle_right.png",
    "retina.jpg",
    "rocket.jpg",
)

Params = dict[str, dict[str, jax.Array]]
optimiser = optax.adam(3e-3)


def init(key: jax.Array) -> Params:
    params = {}
    for i, layer_key in enumerate(jax.random.split(key, len(CHANNELS) - 1)):
        shape = (3, 3, CHANNELS[i], CHANNELS[i + 1])
        kernel = jax.nn.initializers.lecun_normal()(layer_key, shape)
        params[f"conv{i}"] = {"kernel": kernel, "bias": jnp.zeros(shape[-1])}
    return params


def convolve(layer: dict[str, jax.Array], x: jax.Array, stride: int = 1) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    y = jax.lax.conv_general_dilated(
        x, layer["kernel"], (stride, stride), "SAME", None, None, layout
    )
    return y + layer["bias"]


def encode(params: Params, grey: jax.Array) -> jax.Array:
    x = 4 * grey - 2
    for i, stride in enumerate((2, 2, 1, 1)):
        x = jax.nn.gelu(convolve(params[f"conv{i}"], x, stride))
    return x


def decode(params: Params, features: jax.Array, grey: jax.Array) -> jax.Array:
    """The grey photo plus a tint that leaves its brightness alone."""
    tint = jax.image.resize(convolve(params["conv4"], features), (*grey.shape[:3], 3), "linear")
    return grey + 0.5 * (tint - to_grey(tint))


def to_grey(rgb: jax.Array) -> jax.Array:
    return (rgb @ LUMA)[..., None]


@functools.partial(jax.jit, donate_argnums=2)
def train_step(writer: ss.Writer, step: int, state: Any, patches: jax.Array) -> Any:
    params, moments = state
    rgb = patches / 255
    grey = to_grey(rgb)

    def loss_of(params: Params) -> jax.Array:
        features = encode(params, grey)
        features = writer.tap(step, "features", features, every=100, grad=True, on_nonfinite=True)
        return jnp.mean((decode(params, features, grey) - rgb) ** 2)

    loss, grads = jax.value_and_grad(loss_of)(params)
    writer.write(step, {"loss": loss})
    writer.write(step, {"weights": params, "grads": grads}, every=100, on_nonfinite=True)
    updates, moments = optimiser.update(grads, moments)
    return optax.apply_updates(params, updates), moments


def colourise_step(
    writer: ss.Writer, names: list[str], step: int, params: Params, photos: Any, ids: Any
) -> jax.Array:
    grey = to_grey(photos / 255)
    rgb = decode(params, encode(params, grey), grey)
    pixels = jnp.round(255 * jnp.clip(rgb, 0, 1)).astype(jnp.uint8)
    # Strings cannot enter jit, so the names stay on the host and `ids` picks from them.
    writer.write(step, {"colourised": ss.Image(pixels, names=names, ids=ids)})
    return pixels


def find_photos(folder: Path | None) -> tuple[Path, list[str]]:
    """A folder, and the paths of the photos within it."""
    if folder is None:
        import skimage.data

        return Path(skimage.data.__file__).parent, list(SAMPLE_PHOTOS)
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    return folder, [path.relative_to(folder).as_posix() for path in files]


@functools.lru_cache(MAX_TRAINING_PHOTOS)
def load(path: Path) -> np.ndarray | None:
    try:
        with PIL.Image.open(path) as photo:
            photo.draft("RGB", (SIDE, SIDE))
            upright = PIL.ImageOps.exif_transpose(photo).convert("RGB")
            return np.asarray(PIL.ImageOps.fit(upright, (SIDE, SIDE)))
    except (OSError, PIL.Image.DecompressionBombError) as error:
        print(f"Skipping {path}: {error}", file=sys.stderr)
        return None


def random_patches(photos: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    corners = rng.integers(SIDE - PATCH + 1, size=(2 * BATCH, 2))
    chosen = rng.integers(len(photos), size=len(corners))
    spots = zip(chosen, corners, strict=True)
    return np.stack([photos[i][y : y + PATCH, x : x + PATCH] for i, (y, x) in spots])


def batches(folder: Path, names: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Photos and their ids. All batches have one shape, so id -1 marks an empty place."""
    for first in range(0, len(names), BATCH):
        photos, ids = np.zeros((BATCH, SIDE, SIDE, 3), np.uint8), np.full(BATCH, -1, np.int32)
        for place, name in enumerate(names[first : first + BATCH]):
            if (photo := load(folder / name)) is not None:
                photos[place], ids[place] = photo, first + place
        yield photos, ids


def digest(pixels: Any) -> bytes:
    return hashlib.sha256(np.asarray(pixels).tobytes()).digest()


def extracted_photos(folder: Path) -> Iterator[tuple[str, bytes]]:
    """The name and digest of each photo that `ss.extract` lists in its manifest."""
    with open(folder / "manifest.jsonl", encoding="utf-8") as manifest:
        for entry in map(json.loads, manifest):
            if entry["tag"] == "colourised" and entry["name"]:
                with PIL.Image.open(folder / entry["path"]) as photo:
                    yield entry["name"], digest(photo)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo_dir", nargs="?", type=Path, help="default: scikit-image's photos")
    parser.add_argument("--output", type=Path, default=Path("demo-output"))
    parser.add_argument("--steps", type=int, default=1500)
    arguments = parser.parse_args()

    folder, names = find_photos(arguments.photo_dir)
    rng = np.random.default_rng(0)
    loaded = [load(folder / names[i]) for i in rng.permutation(len(names))[:MAX_TRAINING_PHOTOS]]
    photos = [photo for photo in loaded if photo is not None]
    if not photos:
        sys.exit(f"Found no photos in {folder}. Pass a folder with PNG or JPEG files.")

    logs = arguments.output.resolve() / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    logdir = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=logs))
    produced: dict[str, bytes] = {}
    with ss.Writer(logdir) as writer:
        print(f"Training on {len(photos)} photos for {arguments.steps} steps ...", flush=True)
        params = init(jax.random.key(0))
        state = params, optimiser.init(params)
        for step in range(arguments.steps):
            state = train_step(writer, step, state, random_patches(photos, rng))

        print("Colourising ...", flush=True)
        colourise = jax.jit(functools.partial(colourise_step, writer, names))
        for batch, ids in batches(folder, names):
            results = np.asarray(colourise(arguments.steps, state[0], batch, ids))
            produced |= {names[i]: digest(x) for i, x in zip(ids, results, strict=True) if i >= 0}

    extracted = logs.parent / "extracted" / logdir.name
    report = ss.extract(logdir, extracted)
    if report.losses or dict(extracted_photos(extracted)) != produced:
        sys.exit(f"The photos in {extracted} are not what the model produced.")
    if arguments.steps > 0:
        loss = ss.Reader(logdir).scalars("loss")["value"]
        print(f"The loss went from {loss[:20].mean():.4f} to {loss[-20:].mean():.4f}.")
    print(f"Extracted {report.written} files to {extracted}")
    print(f"All {len(produced)} photos in colourised/ match the model's output, pixel for pixel.")
    tensorboard = Path(sys.executable).with_name("tensorboard")
    print("To browse the log, run this and open the SUMMARYSTORE tab:")
    print(" ", shlex.join([str(tensorboard), "--logdir", str(logs)]))


if __name__ == "__main__":
    main()
