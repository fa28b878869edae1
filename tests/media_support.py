"""Videos, sounds, texts and tokenizers for tests."""

import functools
import io
import sysconfig
from pathlib import Path

import av
import nibabel
import numpy as np
import soundfile
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from support import encode, photograph, write_files

END = "<|endoftext|>"


def write_frames(root, lengths):
    """Each frame has its number in every pixel. The names do not sort by it as text."""
    files = {
        f"{video}/{number}.png": encode(Image.new("RGB", (32, 24), (number,) * 3), "PNG")
        for video, length in lengths.items()
        for number in range(length)
    }
    return write_files(root, files)


def video_file(frames, extension="mp4", codec="libx264"):
    """A pan across a picture, with a keyframe in every 12 frames."""
    picture = np.asarray(photograph(48, 64 + frames))
    file = io.BytesIO()
    with av.open(file, "w", {"mkv": "matroska"}.get(extension, extension)) as container:
        stream = container.add_stream(codec, 25, width=64, height=48, gop_size=12)
        for at in range(frames):
            pixels = np.ascontiguousarray(picture[:, at : at + 64])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    return file.getvalue()


def voice(length, channels=1, seed=0):
    """A rising tone under noise, as time × channels."""
    rng = np.random.default_rng(seed)
    time = np.arange(length)[:, None]
    tone = np.sin(rng.uniform(0.05, 0.2, channels) * time * (1 + time / length))
    return (0.4 * tone + rng.normal(0, 0.05, tone.shape)).astype(np.float32)


def sound_file(values, rate=16000, format="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, values, rate, subtype, format=format)
    return file.getvalue()


@functools.cache
def library_texts():
    """Real text: the top modules of Python's library."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [path.read_text("utf-8") for path in modules]


@functools.cache
def trained(kind="bpe"):
    """A tokenizer like GPT-2's, BERT's or T5's."""
    options = {"vocab_size": 500, "special_tokens": [END, "[CLS]", "[UNK]"], "show_progress": False}
    if kind == "bpe":
        tokenizer = Tokenizer(models.BPE())
        split = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(initial_alphabet=split.alphabet(), **options)
    elif kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece())
        split = pre_tokenizers.BertPreTokenizer()
        tokenizer.normalizer = normalizers.BertNormalizer()
        trainer = trainers.WordPieceTrainer(**options)
    else:
        tokenizer = Tokenizer(models.Unigram())
        split = pre_tokenizers.Metaspace()
        tokenizer.normalizer = normalizers.NFKC()
        trainer = trainers.UnigramTrainer(unk_token="[UNK]", **options)
    tokenizer.pre_tokenizer = split
    tokenizer.train_from_iterator([text[:1000] for text in library_texts()], trainer)
    if kind != "bpe":
        special = [(END, 0), ("[CLS]", 1)]
        tokenizer.post_processor = processors.TemplateProcessing(f"[CLS] $A {END}", None, special)
    return tokenizer


def write_tokenizer(folder, kind="bpe"):
    trained(kind).save(str(path := folder / "tokenizer.json"))
    return path


def write_whisper_tokenizer(folder):
    """As on the Hub, its template has neither a language nor a task. Gives the tokens' ids."""
    names = ["startoftranscript", "en", "de", "translate", "transcribe", "notimestamps"]
    tokenizer = Tokenizer.from_str(trained().to_str())
    tokenizer.add_special_tokens([f"<|{name}|>" for name in names])
    template = ["<|startoftranscript|>", "<|notimestamps|>", "$A", END]
    special = [(token, tokenizer.token_to_id(token)) for token in template if token != "$A"]
    tokenizer.post_processor = processors.TemplateProcessing(template, None, special)
    tokenizer.save(str(folder / "tokenizer.json"))
    return {name: tokenizer.token_to_id(f"<|{name}|>") for name in names}


def write_megatron(stem, documents, dtype=np.uint16):
    """Each document is a list of sequences."""
    sequences = [np.asarray(own, dtype) for document in documents for own in document]
    lengths = np.array(list(map(len, sequences)), "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, documents)], dtype="<i8")
    head = b"MMIDIDX\0\0" + np.uint64(1).tobytes() + bytes([8 if dtype == np.uint16 else 4])
    parts = np.array([len(lengths), len(firsts)], "<u8"), lengths, pointers, firsts
    stem.with_suffix(".idx").write_bytes(head + b"".join(part.tobytes() for part in parts))
    np.concatenate(sequences).tofile(stem.with_suffix(".bin"))
    return stem


def write_scans(folder):
    label = np.zeros((40, 50, 60), np.uint8)
    label[5:20, 10:30, 20:25] = 1
    for case in ("case_00000", "case_00001"):
        (folder / case).mkdir(parents=True)
        for name, array in {"imaging": label * np.int16(300), "segmentation": label}.items():
            scan = nibabel.Nifti1Image(array, np.diag([3, 2, 2, 1]))
            nibabel.save(scan, folder / case / f"{name}.nii.gz")
