"""From rows with images and recordings, as people save them, to the processor's own tokens and a viewer's pixels."""

import base64
import io
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from unittest import mock

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
import soundfile
from PIL import Image, ImageFile

from benchmarks import media_rows
from launcher.check import tiny
from launcher.data.media import images, processing
from launcher.data.media.collating import MediaCollator
from launcher.data.media.processing import Processing
from launcher.data.media.read_ahead import ReadAhead
from launcher.data.readers import tables
from launcher.spec.compose import compose
from launcher.tasks.inputs import prepare_data

from support.commands import call, refused
from support.media import multimodal, stock


@pytest.fixture
def seeing(once):
    return multimodal(once, "smolvlm")


@pytest.fixture
def hearing(once):
    return multimodal(once, "qwen2_audio")


def picture(name, size=(90, 60), seed=0):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.RandomState(seed).randint(0, 256, (4, 4, 3), np.uint8)).resize(size).save(name)
    return Path(name).read_bytes()


def keys(world, data, *others):
    path = data if isinstance(data, str) else tiny.write_jsonl(Path("rows.jsonl"), data)
    return [world.basics[0], "hardware.cache_dir=cache", f"data.path={path}", "eval.size=0", *others]


def prepared(world, data, *others):
    spec = compose(keys(world, data, *others))
    facts, corpus = prepare_data(spec)
    return facts, corpus, Processing(spec.replace({"model.media": facts.media}))


def chat(*content, **others):
    content = content[0] if isinstance(content[0], str) else list(content)
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "Tea."}], **others}


def words(text):
    return {"type": "text", "text": text}


def assert_is_the_processors(world, data, parts, *others):
    """The first example, with its tensors, against the processor on these parts."""
    _, corpus, own = prepared(world, data, *others)
    (sequence,) = corpus.train[0].sequences
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": [words("Tea.")]}]
    expected = media_rows.stock_inputs(world.processor, messages, Path())
    assert sequence.ids.tolist() == expected["input_ids"][0].tolist()
    assert world.processor.decode(sequence.ids[sequence.loss_mask]) == "Tea.</s>"
    for name, values in own.run(sequence.media).inputs.items():
        assert np.array_equal(values, expected[name]), name


def url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


IMAGE, ASK = {"type": "image"}, words("And?")
PARTS = [{"type": "image", "path": "a.png"}, ASK, {"type": "image", "path": "in/b.png"}]
LAYOUTS = {
    "paths in parts": lambda a, b: chat(*PARTS),
    "parts beside a list": lambda a, b: chat(IMAGE, ASK, IMAGE, images=["a.png", "in/b.png"]),
    "numbered parts": lambda a, b: chat(IMAGE | {"index": 1}, ASK, IMAGE | {"index": 0}, images=["in/b.png", "a.png"]),
    "tags": lambda a, b: chat("<image>And?<image>", images=["a.png", " in\\b.png"]),
    "tags beside a named list": lambda a, b: chat("<image>And?<image>", image_paths='["a.png", "in/b.png"]'),
    "Alpaca": lambda a, b: {"instruction": "<image>And?<image>", "output": "Tea.", "images": ["a.png", "in/b.png"]},
    "ShareGPT": lambda a, b: {
        "conversations": [{"from": "human", "value": "<image>And?<image>"}, {"from": "gpt", "value": "Tea."}],
        "image": ["a.png", Path("in/b.png").absolute().as_uri()],
    },
    "OpenAI": lambda a, b: chat(
        {"type": "image_url", "image_url": {"url": url(a)}}, ASK, {"type": "input_image", "image_url": url(b)}
    ),
    "Anthropic and Gemini": lambda a, b: chat(
        {"type": "image", "source": {"type": "base64", "data": url(a).partition(",")[2]}},
        ASK,
        {"inline_data": {"mime_type": "image/png", "data": url(b).partition(",")[2]}},
    ),
}


@pytest.fixture
def files():
    return picture("a.png"), picture("in/b.png", (40, 100), seed=1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_processors_tokens_and_pixels(seeing, files, layout):
    assert_is_the_processors(seeing, [LAYOUTS[layout](*files)], PARTS)


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        (chat("And?", image="a.png"), PARTS[:2]),
        ({"prompt": "And?", "response": "Tea.", "image": "a.png", "image_url": "http://127.0.0.1:9/a"}, PARTS[:2]),
        ({"text": "Tea.", "file_name": "a.png"}, PARTS[:1]),
    ],
)
def test_an_image_with_no_place_opens_the_question(seeing, files, row, parts):
    assert_is_the_processors(seeing, [row], parts)


def test_paths_start_at_the_data_file_and_a_copy_of_the_rows_has_its_own_images(seeing, files):
    picture("other/a.png", (33, 47))
    rows = [chat("And?", image="a.png")]
    assert_is_the_processors(seeing, rows, PARTS[:2])
    moved = str(tiny.write_jsonl(Path("other/rows.jsonl"), rows))
    assert_is_the_processors(seeing, moved, [{"type": "image", "path": "other/a.png"}, ASK])
    assert_is_the_processors(seeing, moved, PARTS[:2], "data.media_dir=.")


@pytest.mark.parametrize("how", ["parquet", "save_to_disk", "large row groups"])
def test_tables_are_read_where_they_lie_unless_a_row_cannot_be_reached(seeing, files, how, monkeypatch):
    cells = [[{"bytes": each, "path": None} for each in order] for order in (files[::-1], files[::-1], files)]
    columns = {"prompt": ["<image>Or?<image>"] * 2 + ["<image>And?<image>"], "response": ["Tea."] * 3, "images": cells}
    if how == "save_to_disk":
        table = datasets.Dataset.from_dict(columns).cast_column("images", datasets.List(datasets.Image()))
        table.save_to_disk(path := "saved", num_shards=2)
    else:
        parquet.write_table(pa.table(columns), path := "rows.parquet", row_group_size=2)
    if how == "large row groups":
        monkeypatch.setattr(tables, "_LARGEST_GROUP", 0)
    _, corpus, own = prepared(seeing, path)
    expected = media_rows.stock_inputs(seeing.processor, [{"role": "user", "content": PARTS}], Path())
    assert np.array_equal(own.run(corpus.train[2].sequences[0].media).inputs["pixel_values"], expected["pixel_values"])
    in_cache = b"".join(file.read_bytes() for file in Path("cache").rglob("*") if file.is_file())
    assert (files[0] in in_cache) == (how == "large row groups")


def test_a_web_address_is_fetched_only_when_asked_for(seeing, files):
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=partial(server.serve_forever, 0.01), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        rows = [chat("And?", image=f"{address}/a.png?signature=secret")]
        with mock.patch.object(server, "process_request", side_effect=AssertionError):
            told = refused("data", *keys(seeing, rows))
        assert f"line 1: the image {address}/a.png is a web address" in told
        assert "secret" not in told
        assert_is_the_processors(seeing, rows, PARTS[:2], "data.fetch_urls=true")
        gone = keys(seeing, [chat("And?", image=f"{address}/c.png")], "data.fetch_urls=true")
        assert "cannot be fetched: HTTP Error 404" in refused("data", *gone)
        server.shutdown()


UPRIGHT = np.zeros((32, 48, 3), np.uint8) + np.uint8([40, 90, 200])
UPRIGHT[:16, :16], UPRIGHT[16:, 32:] = (220, 30, 30), (255, 255, 255)
GREY = np.repeat(UPRIGHT[..., :1], 3, axis=2)
# For each EXIF orientation, how a camera that writes it has stored the rows and columns.
STORED = {2: UPRIGHT[:, ::-1], 3: UPRIGHT[::-1, ::-1], 5: UPRIGHT.swapaxes(0, 1), 6: np.rot90(UPRIGHT)}
STORED |= {4: UPRIGHT[::-1], 7: UPRIGHT[::-1, ::-1].swapaxes(0, 1), 8: np.rot90(UPRIGHT, -1)}


def saved(image, kind, **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def turned(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}.get(kind, {})
    return saved(Image.fromarray(STORED[orientation].copy()), kind, exif=exif, **options)


def with_a_hole():
    """Its white corner is black, and transparent."""
    is_white = (UPRIGHT == 255).all(axis=2, keepdims=True)
    return Image.fromarray(np.where(is_white, 0, np.dstack([UPRIGHT, np.full((32, 48), 255, np.uint8)])))


PHOTOS = {
    **{f"JPEG {each}": (partial(turned, "JPEG", each), UPRIGHT) for each in STORED},
    **{f"{kind} 6": (partial(turned, kind, 6), UPRIGHT) for kind in ("PNG", "WEBP", "TIFF")},
    "CMYK": (lambda: saved(Image.fromarray(UPRIGHT).convert("CMYK"), "JPEG", quality=100), UPRIGHT),
    "palette": (lambda: saved(Image.fromarray(UPRIGHT).quantize(4), "GIF"), UPRIGHT),
    "alpha": (lambda: saved(with_a_hole(), "PNG"), UPRIGHT),
    "transparent palette": (lambda: saved(with_a_hole().quantize(4), "PNG"), UPRIGHT),
    "grey": (lambda: saved(Image.fromarray(GREY[..., 0]), "PNG"), GREY),
    **{
        f"16 bits in {kind}": (partial(saved, Image.fromarray(GREY[..., 0].astype(np.uint16) * 257), kind), GREY)
        for kind in ("PNG", "TIFF", "PPM")
    },
}


@pytest.mark.parametrize("name", PHOTOS)
def test_a_photo_gives_what_a_viewer_shows(name):
    make, shown = PHOTOS[name]
    assert images.measure(content := make()) == (48, 32)
    assert np.abs(np.asarray(images.decode(content, (48, 32)), int) - shown).max() <= 3


def test_preparing_makes_no_bitmap_of_a_png_or_a_jpeg(seeing, monkeypatch):
    picture("a.png", (800, 640)), picture("b.jpg", (800, 640))
    loaded, load = [], ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: loaded.append(image.size) or load(image))
    prepared(seeing, [chat("And?", images=["a.png", "b.jpg"])])
    assert loaded == [(100, 80)]


BAD_ROWS = {
    "gone.png is missing": chat("And?", image="gone.png"),
    "cut.jpg is damaged: image file is truncated": chat("And?", image="cut.jpg"),
    "cut.png is damaged": chat("And?", image="cut.png"),
    "rows.jsonl is not an image": chat("And?", image="rows.jsonl"),
    "huge.png has more than the 134,217,728 pixels": chat("And?", image="huge.png"),
    "the embedded image is not valid base64": chat("And?", image="data:image/png;base64,@@"),
    "must be a path, an address or a file's bytes, and is '7'": chat("And?", image=7),
    "have 2 places for an image, and the row gives 1 image": chat("<image><image>", images=["a.png"]),
    "have 1 place for an image, and the row gives 2 images": chat(IMAGE, images=["a.png", "a.png"]),
    "have 1 place for an image, and the row gives 0 images": chat("<image>And?"),
    "there is a video in 'videos', and video cannot be trained": chat("<video>And?", videos=["a.mp4"]),
    "there is a video in a message": chat({"type": "video", "path": "a.mp4"}),
    "the assistant message has an image": {
        "messages": [{"role": "user", "content": "Draw."}, {"role": "assistant", "content": PARTS}]
    },
}


@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_row_is_named(seeing, files, cause):
    Path("cut.png").write_bytes(files[0][:-40])
    Path("cut.jpg").write_bytes(picture("cut.jpg", (400, 300))[:-400])
    if "huge" in cause:
        Image.new("1", (12_000, 12_000)).save("huge.png")
    good, bad = chat("And?", image="a.png"), BAD_ROWS[cause]
    told = " ".join(refused("data", *keys(seeing, [chat("Hello."), bad, good])).split())
    assert "rows.jsonl, line 2: " in told
    assert cause in told


def test_a_tag_in_an_answer_or_in_a_source_with_no_images_is_text(seeing, files):
    svg = {"prompt": "What is <image>?", "response": "An <image> tag."}
    tiny.write_jsonl(Path("svg.jsonl"), [svg])
    tiny.write_jsonl(Path("seen.jsonl"), [chat("And?", image="a.png")])
    spec = compose([*seeing.basics[:2], "data.sources=[{path: svg.jsonl}, {path: seen.jsonl}]", "eval.size=0"])
    (sequence,) = prepare_data(spec).corpus.train[0].sequences
    assert seeing.processor.image_token_id not in sequence.ids
    assert seeing.processor.decode(sequence.ids) == "<s>user:\nWhat is <image>?</s>assistant:\nAn <image> tag.</s>"


@pytest.mark.parametrize("choice", ["auto", "cut", "shorten"])
def test_no_cut_goes_through_an_image(seeing, files, choice):
    row = {"messages": [*chat(*PARTS[:2])["messages"], *chat(PARTS[2], ASK)["messages"]]}
    (whole,) = prepared(seeing, [row])[1].train[0].sequences
    first, second = whole.media
    limit = f"data.max_length={second.start + 5}"
    (kept,) = prepared(seeing, [row], limit, f"data.too_long={choice}")[1].train[0].sequences
    assert kept.media == (first,)
    assert len(kept.ids) <= second.start
    assert kept.ids.tolist() == whole.ids[: len(kept.ids)].tolist()
    told = refused("data", *keys(seeing, [row], f"data.max_length={first.end - 1}", f"data.too_long={choice}"))
    assert "data.max_image_tokens makes images shorter" in told


def test_training_every_token_leaves_out_the_images(seeing, files):
    (sequence,) = prepared(seeing, [chat(*PARTS)], "data.train_on=all")[1].train[0].sequences
    untrained = [0, *(at for each in sequence.media for at in range(each.start, each.end))]
    assert np.flatnonzero(~sequence.loss_mask).tolist() == untrained


def test_one_question_about_two_images_is_two_rows(seeing, files):
    picture("c.png", seed=5)
    rows = [chat("And?", image=name) for name in ("a.png", "c.png", "a.png")]
    facts, corpus, _ = prepared(seeing, rows, "data.deduplicate=true")
    assert facts.examples == len(set(corpus.train.keys()[:, 0])) == 2


def test_launch_data_shows_each_images_tokens(seeing, files):
    shown = call("data", *keys(seeing, [chat(*PARTS)])).out
    counts = [
        len(seeing.processor(text="<image>", images=[Image.open(each)], add_special_tokens=False)["input_ids"][0])
        for each in ("a.png", "in/b.png")
    ]
    assert f"⟨a.png, image of 90 × 60: {counts[0]} tokens⟩And?⟨b.png, image of 40 × 100: {counts[1]} tokens⟩" in shown
    (line,) = call("data", *keys(seeing, [chat(*PARTS)]), "--json").out.splitlines()
    assert [each["end"] - each["start"] for each in json.loads(line)["media"]] == counts


def test_the_processor_has_the_last_word_on_an_images_tokens(seeing, files, monkeypatch):
    """Here its forecast gives two sizes the same tokens, wrongly."""
    monkeypatch.setattr(processing.Processing, "_likeness", lambda _, kind, size: size in ((90, 60), (40, 100)) or size)
    _, corpus, own = prepared(seeing, [chat(*PARTS)])
    batch = MediaCollator(own, stock(seeing), packed=True)(corpus.train[0].sequences)
    messages = [{"role": "user", "content": PARTS}, {"role": "assistant", "content": [words("Tea.")]}]
    expected = media_rows.stock_inputs(seeing.processor, messages, Path())["input_ids"]
    assert corpus.train[0].size != expected.numel()
    assert batch["inputs"]["input_ids"].tolist() == expected.tolist()
    assert seeing.processor.decode(batch["targets"]) == "Tea.</s>"


def test_a_template_that_leaves_images_out_is_refused(seeing, files):
    blind = "{% for m in messages %}{{ m.content if m.content is string else m.content[-1].text }}</s>{% endfor %}"
    Path("blind.jinja").write_text(blind)
    told = refused("data", *keys(seeing, [chat(*PARTS[:2])], "model.chat_template=blind.jinja"))
    assert "the chat template writes the token for 0" in told


def test_tokens_that_are_not_the_processors_are_refused(seeing, files, monkeypatch):
    monkeypatch.setattr(processing.Processing, "token_names", set())
    span = Processing.span
    monkeypatch.setattr(Processing, "span", lambda *given: span(*given)._replace(after="!"))
    assert "where a trained prompt would have '!" in refused("data", *keys(seeing, [chat(*PARTS)]))


def test_recordings_take_the_same_path(hearing):
    tone = np.sin(np.arange(22_050) * 2 * np.pi * 440 / 44_100)
    soundfile.write("stereo.flac", np.stack([0.6 * tone, 0.2 * tone], axis=1), 44_100)
    soundfile.write("plain.wav", np.random.RandomState(0).uniform(-0.3, 0.3, 9_000), 16_000)
    parts = [{"type": "audio", "path": "plain.wav"}, ASK]
    inline = {"type": "input_audio", "input_audio": {"data": base64.b64encode(Path("plain.wav").read_bytes()).decode()}}
    for row in (chat(*parts), chat("<audio>And?", audios=["plain.wav"]), chat(inline, ASK)):
        assert_is_the_processors(hearing, [row], parts)

    _, corpus, own = prepared(hearing, [chat("And?", audio="stereo.flac")])
    heard = own.decode(corpus.train[0].sequences[0].media[0])
    expected = 0.4 * np.sin(np.arange(8_000) * 2 * np.pi * 440 / 16_000)
    assert np.abs(heard - expected)[100:-100].max() < 1e-3


@pytest.mark.parametrize(("samples", "cause"), [(16_000 * 11, "would cut its end off"), (100, "shorter than 0.1")])
def test_a_recording_that_the_model_would_not_hear_whole_is_named(hearing, samples, cause):
    soundfile.write("a.wav", np.zeros(samples), 16_000)
    assert cause in " ".join(refused("data", *keys(hearing, [chat("And?", audio="a.wav")])).split())


def test_a_medium_that_the_model_lacks_is_dropped_and_counted(hearing, files):
    soundfile.write("a.wav", np.zeros(8_000), 16_000)
    shown = call("data", *keys(hearing, [chat("And?", audio="a.wav"), chat("And?", image="a.png")])).out
    assert "1 dropped (an image in 'image', where only text and audio is trained)" in shown


def test_only_a_few_micro_batches_are_decoded_ahead():
    decoded = []
    ahead = ReadAhead(lambda key: decoded.append(key) or key, ahead=2)
    for key in range(10):
        ahead.expect(key)
    assert ahead.take(0) == 0
    ahead.pool.shutdown()
    assert sorted(decoded) == [0, 1, 2]
