import io
import json
import pickle
import random
from dataclasses import replace

import pytest
import sentencepiece
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.prepared import stored_ids
from support.tiny_data import tiny_documents, tiny_tokenizer, write_jsonl
from trapezia.data.dataset import open_dataset
from trapezia.data.tokenizer import is_tokenizer_staged, load_tokenizer, tokenizer_from_bytes
from trapezia.data.tokenizer_training import sample_passages, train_sentencepiece
from trapezia.data.vocabularies import AddedToken
from trapezia.errors import UserError

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWKWARD = " \t\r\n\0\x1b\x7f\xa0▁▅⁇\ufdd0\ufdd1\ufeff\ufffdeé\u0301ﬁ😀"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def smol(skip_outside_ci):
    try:
        return load_tokenizer(SMOL)
    except UserError as error:
        skip_outside_ci(str(error))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.text(AWKWARD) | st.text())
@example("def f():\r\n\tif x:  \n        return '▁<s></s><unk><0x41>'  ")
def test_our_tokenizer_gives_back_any_text_even_to_plain_sentencepiece(model, text):
    tokenizer, plain = load_tokenizer(model), sentencepiece.SentencePieceProcessor(model_file=str(model))
    ids = tokenizer.encode(text)
    assert ids == plain.encode(text) and not {0, 1, 2} & set(ids)
    assert tokenizer.decode(ids) == plain.decode(ids) == text
    if not {"\ufdd0", "\ufdd1"} & set(text):
        assert sum(tokenizer.token_bytes(ids)) == len(text.encode())


@pytest.mark.parametrize("spaces", [0, 1])
def test_a_sample_with_hardly_a_space_still_gives_spaces_back(spaces):
    draw, signs = random.Random(0), [chr(0x4E00 + offset) for offset in range(40)]
    passages = ["".join(draw.choices(signs, k=900)) for _ in range(20)]
    passages[0] += " " * spaces
    plain = sentencepiece.SentencePieceProcessor(model_proto=train_sentencepiece(passages, 320))
    assert plain.vocab_size() == 320
    for text in "see page 4  of 9 ", AWKWARD, passages[0]:
        assert plain.decode(plain.encode(text)) == text


STOP = "<|stop|>"


@pytest.mark.parametrize(
    ("files", "bos_and_eos"),
    [
        ({}, (1, 2)),
        ({"tokenizer_config": {"eos_token": "<s>", "bos_token": None}}, (None, 1)),
        (
            {"tokenizer_config": {"eos_token": STOP, "added_tokens_decoder": {"386": {"content": STOP}}}},
            (1, 386),
        ),
        (
            {
                "tokenizer_config": {"eos_token": "</s>"},
                "special_tokens_map": {"eos_token": {"content": STOP}},
                "added_tokens": {STOP: 384},
            },
            (1, 384),
        ),
        ({"tokenizer_config": {"eos_token": STOP}}, (1, None)),
    ],
)
def test_a_folders_own_settings_decide_its_eos(model, tmp_path, files, bos_and_eos):
    (tmp_path / "tokenizer.model").write_bytes(model.read_bytes())
    for name, fields in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(fields))
    tokenizer, bare = load_tokenizer(tmp_path), load_tokenizer(model)
    assert (tokenizer.bos_id, tokenizer.eos_id) == bos_and_eos
    assert tokenizer.fingerprint == bare.fingerprint and tokenizer.encode(STOP) == bare.encode(STOP)


def test_an_eos_beyond_the_file_ends_prepared_documents(model, tmp_path, cli):
    (tmp_path / "tokenizer.model").write_bytes(model.read_bytes())
    settings = {"eos_token": STOP, "added_tokens_decoder": {"386": {"content": STOP, "special": True}}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    text, out = write_jsonl(tmp_path / "text/text.jsonl", ["A heron"]), tmp_path / "out"
    assert cli("prepare", text, "--tokenizer", tmp_path, "--out", out, "--workers", 1).status == 0
    ids, stored = stored_ids(out), open_dataset(out).tokenizer()
    assert ids == [*load_tokenizer(model).encode("A heron"), 386]
    assert (stored.vocab_size, stored.eos_id, stored.decode([*ids, 385])) == (387, 386, "A heron")


def lossy_tokenizers():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny_documents(5)), model_writer=model, vocab_size=60, minloglevel=2
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "fine": 2}, unk_token="?"))
    words.normalizer = tokenizers.normalizers.NFKC()
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return [tokenizer_from_bytes("lossy", content) for content in (model.getvalue(), words.to_str().encode())]


def test_bytes_are_the_texts_own_also_under_a_lossy_tokenizer(model):
    pieces, words = lossy_tokenizers()
    texts = ["the   ﬁne 😀😀 ", AWKWARD + " the<call> end", "the"]
    assert words.encode_with_bytes(texts)[0][1].tolist() == [3, 3 + 5, 1 + 8 + 1]
    extended = pieces.with_added({60: AddedToken("<call>", matched=True)})
    for tokenizer in pieces, words, extended, load_tokenizer(model):
        for text, (ids, counts) in zip(texts, tokenizer.encode_with_bytes(texts), strict=True):
            assert ids.tolist() == tokenizer.encode(text) and len(counts) == len(ids)
            assert counts.sum() == len(text.encode()) and counts.min() >= 0


def test_another_sentencepiece_model_gives_its_plain_ids(shared):
    path = shared / "golden/protocol/tokenizer.model"
    texts = [json.loads(line)["text"] for line in (path.parent / "books.jsonl").read_text().splitlines()]
    plain = sentencepiece.SentencePieceProcessor(model_file=str(path))
    assert load_tokenizer(path).encode_batch([*texts, AWKWARD]) == plain.encode([*texts, AWKWARD])


def test_the_command_trains_the_asked_size_and_the_same_bytes_each_time(tmp_path, cli):
    text = write_jsonl(tmp_path / "text.jsonl", tiny_documents())
    first, second = tmp_path / "a b/first.model", tmp_path / "second.model"
    for out in first, second:
        result = cli("tokenizer", text, "--vocab_size", 350, "--out", out, "--json").json
    assert result["vocab_size"] == load_tokenizer(first).vocab_size == 350 and result["bytes_per_token"] > 1.5
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize(
    ("size", "message"), [(100, "must exceed"), (260, "needs at least"), (50_000, "at most")]
)
def test_a_size_that_the_text_cannot_give_is_explained(tmp_path, cli, size, message):
    text = write_jsonl(tmp_path / "text.jsonl", tiny_documents(10))
    assert message in cli("tokenizer", text, "--vocab_size", size, "--out", tmp_path / "t.model").error
    assert [path.name for path in tmp_path.iterdir()] == ["text.jsonl"]


def test_the_training_sample_is_spread_over_the_text():
    sample = sample_passages(("a" * 100_000, "b" * 200_000, "c" * 100_000), 100_000)
    assert len(sample) == 100 and 35 < sum(passage[0] == "b" for passage in sample) < 65


def test_saving_keeps_the_fingerprint_bos_and_eos(model, smol, tmp_path):
    for tokenizer in replace(load_tokenizer(model), eos_id=7), smol:
        tokenizer.save(tmp_path)
        loaded = load_tokenizer(tmp_path)
        assert replace(loaded, name=tokenizer.name) == tokenizer


def test_a_hub_tokenizer_has_its_own_ids_and_special_tokens(smol):
    text = "Héllo,  wörld!\r\n\tx = 12345 😀"
    ids = smol.encode(text)
    assert ids == tokenizers.Tokenizer.from_buffer(smol.content).encode(text, add_special_tokens=False).ids
    assert smol.decode([*ids, smol.eos_id, 10**6]) == text and sum(smol.token_bytes(ids)) == len(
        text.encode()
    )
    assert (smol.vocab_size, smol.bos_id, smol.eos_id) == (49_152, 1, 2) and is_tokenizer_staged(SMOL)


def test_a_special_spelling_stays_text_also_in_a_worker(smol):
    text = "a<|endoftext|>b <|im_end|>"
    for tokenizer in smol, pickle.loads(pickle.dumps(smol)):
        assert not {0, 2} & set(tokenizer.encode(text)) and tokenizer.decode(tokenizer.encode(text)) == text


def test_a_special_spelling_stays_text_where_the_model_itself_has_it(tmp_path):
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((letter, -1.0) for letter in "</s>ab")]
    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    unigram.add_special_tokens(["</s>"])
    unigram.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.eos_id == 1 and tokenizer.encode("a</s>b") == [6, 2, 3, 4, 5, 7]


def test_a_vocabulary_above_65536_is_stored_as_uint32_and_never_truncated(tmp_path, cli):
    vocabulary = {f"w{index}": index for index in range(70_000)}
    made_up = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    made_up.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made_up.add_special_tokens(["[START]", "[END]"])
    made_up.post_processor = tokenizers.processors.TemplateProcessing(
        "[START] $A", None, [("[START]", 70_000)]
    )
    made_up.enable_truncation(2)
    made_up.enable_padding(length=9)
    (path := tmp_path / "words.JSON").write_text(made_up.to_str(), encoding="utf-16")
    text = write_jsonl(tmp_path / "text.jsonl", ["w69999 w65536 w3", "w5"])
    words = "prepare", text, "--tokenizer", path, "--out", tmp_path / "out"
    assert "has no EOS token" in cli(*words).error
    assert "has no token '[STOP]'" in cli(*words, "--eos_token", "[STOP]").error
    assert "has no BOS token" in cli(*words, "--eos_token", "[END]", "--bos").error
    assert cli(*words, "--eos_token", "[END]", "--json").json["dtype"] == "uint32"
    assert stored_ids(tmp_path / "out") == [69_999, 65_536, 3, 70_001, 5, 70_001]
    assert open_dataset(tmp_path / "out").tokenizer().eos_id == 70_001


@pytest.mark.parametrize("content", [b"", b"{}", b'{"model": ', b"plain words"])
def test_a_file_that_is_no_tokenizer_is_refused(tmp_path, content):
    (tmp_path / "tokenizer.model").write_bytes(content)
    with pytest.raises(UserError, match="neither a SentencePiece model nor"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("name", ["absent.model", "absent/tokenizer.model", "absent/tokenizer.json"])
def test_a_missing_file_is_not_taken_for_a_hub_model(name):
    with pytest.raises(UserError, match="does not exist"):
        load_tokenizer(name)
