"""Real torch tensors go in, and a real data loader reads items out."""

import numpy as np
import pytest
import torch

import summarystore as ss
from support.logs import round_trip

pytestmark = pytest.mark.peers

X = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
DTYPES = """bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64
complex64 complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"""


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_dtype_keeps_its_bits(tmp_path, name):
    dtype, top = getattr(torch, name), 2 if name == "bool" else 256
    data = np.random.default_rng(0).integers(0, top, (3, 64 * dtype.itemsize), np.uint8)
    tensor = torch.from_numpy(data).view(dtype)
    with ss.Writer(tmp_path) as writer:
        writer.write(0, {"whole": tensor, "turned": tensor.T[::2], "one": tensor[1, 1]})
    whole, turned, one = (summary.read() for summary in ss.Reader(tmp_path).summaries())
    assert (whole.dtype.name, whole.shape, whole.tobytes()) == (name, (3, 64), data.tobytes())
    assert (turned.dtype, turned.tobytes()) == (whole.dtype, whole.T[::2].tobytes())
    assert (one.dtype, one.tobytes()) == (whole.dtype, whole[1, 1:2].tobytes())


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: torch.nn.Parameter(X) * 2, X.numpy() * 2),
        (lambda: torch.nn.Parameter(X), X.numpy()),
        (lambda: X[0].expand(3, 6), np.broadcast_to(X[0].numpy(), (3, 6))),
        (lambda: torch.complex(X, X).conj(), X.numpy() * np.complex64(1 - 1j)),
        (lambda: torch.complex(X, X).conj().imag, -X.numpy()),
        (lambda: X.relu().to_sparse(), X.relu().numpy()),
        (lambda: X[:0], X[:0].numpy()),
        (lambda: torch.quantize_per_tensor(X.round(), 0.5, 0, torch.qint8), X.round().numpy()),
        (lambda: torch.ones(2, dtype=torch.complex32), np.ones(2, np.complex64)),
        (lambda: ss.Tensor(list(torch.nn.Parameter(X))), X.numpy()),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_views_and_special_layouts_give_their_elements(tmp_path, make, expected):
    np.testing.assert_array_equal(round_trip(tmp_path, make()).read(), expected, strict=True)


def test_a_tensor_without_data_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"'x' is a torch tensor.*Pass a plain"):
        round_trip(tmp_path, torch.empty(3, device="meta"))


def test_a_training_loop_writes_its_state_as_it_was_at_each_step(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(6, 2), torch.nn.BatchNorm1d(2)).bfloat16()
    optimiser, weights = torch.optim.Adam(model.parameters(), 0.1), []
    with ss.Writer(tmp_path) as writer:
        for step in torch.arange(3):
            loss = (model(X.bfloat16()) - 1).abs().mean()
            weights.append(model[0].weight.detach().float().numpy())
            values = {"loss": loss, "model": model.state_dict(), "adam": optimiser.state_dict()}
            writer.write(step, values, when=loss > 0)
            loss.backward()
            optimiser.step()
    reader = ss.Reader(tmp_path)
    assert {f"model/{name}" for name in model.state_dict()} < set(reader.tags())
    assert reader.get("adam/state/0/exp_avg", 2).dtype.name == "bfloat16"
    assert reader.get("loss", 2).kind == "scalar" and reader.get("loss", 2).read() == loss.item()
    np.testing.assert_array_equal(np.float32(list(reader.items("model/0.weight"))), weights)
    assert (weights[0] != weights[2]).any()


def test_the_wrappers_take_tensors(tmp_path):
    x = torch.rand(2, 3, 5, 7, dtype=torch.bfloat16, requires_grad=True)
    last = x.permute(0, 2, 3, 1)
    values = {
        "image": ss.Image(last, names=["a", "b"], ids=torch.tensor([1, 0])),
        "video": ss.Video(last, 5),
        "audio": ss.Audio(last[0], 8000),
        "histogram": ss.Histogram(x),
        "file": ss.File(torch.tensor([104, 105], dtype=torch.uint8), "hi.txt"),
        "hparams": ss.HParams({"lr": torch.tensor(0.1), "dtype": torch.bfloat16}),
    }
    with ss.Writer(tmp_path) as writer:
        writer.write(0, values)
    image, video, audio, histogram, file, hparams = ss.Reader(tmp_path).summaries()
    expected = last.detach().float().numpy()
    assert image.names == ("b", "a") and image.dtype.name == "bfloat16"
    assert (image.read() == expected).all() and (video.read() == expected).all()
    assert (audio.read() == expected[0]).all()
    assert histogram.read()[:, 2].sum() == x.numel() and file.encoded() == b"hi"
    assert hparams.read().split() == ["{", '"lr":', "0.1,", '"dtype":', '"torch.bfloat16"', "}"]


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("error:.*not writable")
def test_a_data_loader_reads_items_from_worker_processes(tmp_path, start):
    images = np.random.default_rng(0).integers(0, 256, (23, 8, 9, 3), np.uint8)
    images[:, 0, 0, 0] = np.arange(23)
    with ss.Writer(tmp_path) as writer:
        for step, batch in enumerate(np.array_split(images, 4)):
            writer.write(step, {"out": ss.Image(batch)})
    items = ss.Reader(tmp_path).items("out")
    items[0]  # The parent has read too, so the workers inherit whatever that left open.
    loader = torch.utils.data.DataLoader(
        items,
        batch_size=4,
        shuffle=True,
        generator=torch.Generator().manual_seed(0),
        num_workers=2,
        multiprocessing_context=start,
        persistent_workers=True,
    )
    for _ in range(2):
        found = torch.cat(list(loader)).numpy()
        np.testing.assert_array_equal(found[found[:, 0, 0, 0].argsort()], images, strict=True)
