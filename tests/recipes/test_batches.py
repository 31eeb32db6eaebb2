"""Two sides' rows, compared as text."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alignment.drivers.recipes.data import pieces
from alignment.recipes.batches import SideRows, compare_batches
from alignment.spec.drawn import Row

CHATS = [
    ("Why is the sky blue?", "Air scatters blue light more than red."),
    ("Name a prime above fifty.", "Fifty-three is one."),
    ("How long does an egg boil?", "Seven minutes, and then it has to be cooled in water for a while."),
    ("Which planet is the largest?", "Jupiter."),
]


def row(chat, *, head="<user>", middle="<assistant>", end="<end>", limit=None, all_trained=False, padding=(), shift=0):
    prompt = head + chat[0] + middle
    text = (prompt + chat[1] + end)[:limit]
    tokens = [ord(character) + shift for character in text]
    labels = [token if all_trained or at >= len(prompt) else -100 for at, token in enumerate(tokens)]
    return Row(tokens, [*labels[1:], -100], list(range(len(tokens))), list(text), list(padding))


def compare(ours, theirs, limits=(None, None)):
    return compare_batches(SideRows("torch", ours, limits[0]), SideRows("paddle", theirs, limits[1]), 2, 1)


def rows(chats=CHATS, **options):
    return [row(chat, **options) for chat in chats]


def test_equal_rows_give_nothing():
    assert compare(rows(), rows()) == []


def test_a_template_is_shown_at_its_first_token():
    (finding,) = compare(rows(), rows(middle="<assistant>\n"))
    assert (finding.cause_kind, finding.step, finding.phase, finding.name) == ("template", 1, "load", "data")
    assert finding.cause.endswith('at token 37: nothing on torch, and "\\n" on paddle')
    assert finding.text["torch"].startswith('"<user>Why is the sky blue?<assistant>" >> "Air')
    assert finding.text["paddle"].startswith('"<user>Why is the sky blue?<assistant>" >> "\\nAir')


def test_a_long_system_prompt_is_a_template_and_no_other_sample():
    (finding,) = compare(rows(), rows(head="<system>You are a helpful assistant, who answers in detail.<user>"))
    assert finding.cause_kind == "template"


def test_an_ending_on_one_side_is_a_template():
    (finding,) = compare(rows(end=""), rows())
    assert finding.cause_kind == "template"
    assert finding.text["torch"].endswith("(the row ends)")


def test_each_distinct_edit_is_a_finding_and_masks_are_compared_behind_them():
    findings = compare(rows(padding=(0,)), rows(head="<s><user>", end="<end>!", all_trained=True))
    assert sorted(finding.cause_kind for finding in findings) == ["masking", "padding", "template", "template"]


def test_masking():
    (finding,) = compare(rows(), rows(all_trained=True))
    assert finding.cause.endswith(
        'from token 1, "user>Why is the sky blue?<assist"... is in the loss on paddle, and masked on torch'
    )
    assert (finding.text["torch"][-8:], finding.text["paddle"][-13:]) == ("(masked)", "(in the loss)")


def test_labels_that_are_not_shifted():
    unshifted = [each._replace(labels=each.tokens) for each in rows()]
    (finding,) = compare(rows(all_trained=True), unshifted)
    assert (finding.cause_kind, "the label of token 0" in finding.cause) == ("masking", True)


def test_a_cut_sample_is_found_at_its_own_step():
    (finding,) = compare(rows(), rows(limit=90), (200, 90))
    assert (finding.cause_kind, finding.step) == ("truncation", 2)
    assert "from token 90" in finding.cause


def test_a_sample_that_is_cut_at_its_start():
    cut = [Row(*(part[-90:] for part in each))._replace(positions=each.positions[:90]) for each in rows()]
    assert [finding.cause_kind for finding in compare(rows(), cut, (200, 90))] == ["truncation"]


def test_a_dropped_sample_is_truncation_and_not_order():
    (finding,) = compare(rows(), rows([*CHATS[:2], CHATS[3], ("Is ice water?", "Yes, frozen.")]), (200, 90))
    assert (finding.cause_kind, finding.step) == ("truncation", 2)
    assert "paddle, limited to 90, drops it" in finding.cause


def test_a_template_is_found_behind_another_order():
    findings = compare(rows(), rows(CHATS[::-1], head="<s><user>"))
    assert {finding.cause_kind for finding in findings} == {"order", "template"}


def test_the_same_text_in_other_tokens():
    assert [finding.cause_kind for finding in compare(rows(), rows(shift=1))] == ["tokenizer"]


def test_positions():
    from_one = [each._replace(positions=[at + 1 for at in each.positions]) for each in rows()]
    assert [finding.cause_kind for finding in compare(rows(), from_one)] == ["positions"]


@pytest.mark.parametrize(
    ("padding", "words"),
    [((0, 0, 0), "gets 1 padding tokens on torch, and 3"), ((7,), "token is [0] on torch, and [7]")],
)
def test_padding(padding, words):
    (finding,) = compare(rows(padding=(0,)), rows(padding=padding))
    assert (finding.cause_kind, words in finding.cause) == ("padding", True)


@given(st.data())
def test_any_change_to_any_row_is_found(data):
    changed = rows(padding=(0, 0))
    victim = data.draw(st.sampled_from(changed))
    values = getattr(victim, data.draw(st.sampled_from(["tokens", "labels", "positions", "padding"])))
    values[data.draw(st.integers(0, len(values) - 1))] += data.draw(st.integers(1, 9))
    assert compare(rows(padding=(0, 0)), changed)


@given(st.permutations(CHATS))
def test_only_another_order_is_called_order(chats):
    assert [finding.cause_kind for finding in compare(rows(), rows(chats))] == ["order"] * (chats != CHATS)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_pieces_of_bytes_join_to_the_text(text):
    tokens = list(text.encode())
    texts = pieces(tokens, lambda some: bytes(some).decode(errors="replace"))
    assert ("".join(texts), len(texts)) == (text, len(tokens))


def test_a_changed_sample_is_not_blamed_on_the_template():
    changed = [*CHATS[:2], (CHATS[2][0], CHATS[2][1].replace("Seven", "Nine")), CHATS[3]]
    sides = SideRows("torch", rows() * 2), SideRows("paddle", rows(changed, head="<s><user>") * 2)
    findings = compare_batches(*sides, 2, 1, files_differ=True)
    assert [(each.cause_kind, each.step) for each in findings] == [("template", 1), ("dataset", 2)]


def test_a_second_epoch_repeats_no_finding():
    assert len(compare(rows() * 3, rows(all_trained=True) * 3)) == 1


def test_other_tokens_inside_a_masked_answer_do_not_split_it():
    (ours,), (theirs,) = rows(CHATS[:1]), rows(CHATS[:1])
    theirs.tokens[45], ours = 1000, ours._replace(labels=[-100] * len(ours.labels))
    findings = {each.cause_kind: each.cause for each in compare([ours], [theirs])}
    assert '"Air scatters blue light more tha"... is in the loss on paddle' in findings["masking"]
    assert findings["tokenizer"].endswith('116 "t" on torch, and 1000 "t" on paddle')


@pytest.mark.parametrize("middle", ["<assistant>", "<assistant>\n"])
@pytest.mark.parametrize("side", ["torch", "paddle"])
def test_a_sample_that_one_side_repeats_at_the_end_of_each_epoch(side, middle):
    pair = rows(middle=middle) * 5, rows([*CHATS, CHATS[-1]]) * 4
    (finding,) = (each for each in compare(*pair[:: 1 if side == "paddle" else -1]) if each.cause_kind != "template")
    assert (finding.cause_kind, finding.step) == ("repetition", 3) and f"{side} repeats" in finding.cause
