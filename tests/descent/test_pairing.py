"""Two programs part at the line that is marked `# here`."""

import numpy as np
import pytest

from alignment.capture.tracing import graph
from alignment.dump.keys import Key
from alignment.dump.operations import read_trace, write_trace
from alignment.errors import AlignError

FUTURE = np.triu(np.ones((24, 24), bool), 1)


def rank(finding, side="right"):
    return next((n for n, place in enumerate(finding.source[side], 1) if place.code.endswith("# here")), None)


def mlp(ops, x, w):
    gate = ops.matmul(x, w)
    active = ops.silu(gate)  # here
    return ops.mul(active, x)


def mlp_with_gelu(ops, x, w):
    gate = ops.transpose(ops.matmul(ops.transpose(w), ops.transpose(x)))
    active = ops.gelu(gate)  # here
    return ops.mul(active, x)


def attention(scale=0.25, mask=FUTURE):
    def program(ops, x, w):
        scores = ops.matmul(x, w)
        scores = ops.mul(scores, scale)
        scores = scores if mask is None else ops.masked_fill(scores, mask)
        return ops.matmul(ops.softmax(scores), x)

    return program


@pytest.mark.parametrize("seed", range(5))
def test_another_activation_is_the_cause_and_the_line_on_both_sides(compare, seed):
    finding = compare(mlp, mlp_with_gelu, seed=seed)
    assert (finding.cause_kind, finding.cause) == ("activation", "silu on left, gelu on right")
    assert (rank(finding, "left"), rank(finding)) == (1, 1)
    assert [finding.source[side][0].op for side in ("left", "right")] == ["silu", "gelu"]
    assert all(place.op == "matmul" for place in finding.last_shared.values())
    assert any(line.endswith("# here") for line in finding.excerpts["right"][0].lines)


def test_a_cause_that_a_hypothesis_proved_stays(compare):
    finding = compare(mlp, mlp_with_gelu, cause_kind="factor")
    assert (finding.cause_kind, finding.cause, rank(finding)) == ("factor", "as before", 1)


def test_split_and_fused_steps_before_the_fault_draw_no_attention(compare):
    def fused(ops, x, w):
        return ops.add(ops.swiglu(ops.matmul(x, w), x), 1e-3)

    def in_pieces(ops, x, w):
        halves = [ops.matmul(ops.slice(x, np.s_[:, half]), ops.slice(w, half)) for half in (np.s_[:12], np.s_[12:])]
        gate = ops.add(*halves)
        product = ops.mul(ops.mul(gate, x), ops.sigmoid(gate))
        return ops.add(product, 1e-4)  # here

    finding = compare(fused, in_pieces)
    assert (finding.cause, rank(finding)) == ("add with 0.001 on left, 0.0001 on right", 1)


def test_two_ways_to_one_activation_are_not_blamed_for_a_later_fault(compare):
    def doubled(ops, x, w):
        gate = ops.matmul(x, w)
        return ops.mul(ops.mul(ops.sigmoid(gate), 2.0), ops.mul(gate, x))

    def unnormalised(ops, x, w):
        return ops.mul(ops.sum(ops.mul(x, w), -1), 0.5)

    assert compare(mlp, doubled).cause_kind == "unknown"
    assert compare(lambda ops, x, w: ops.mean(ops.mul(x, w), -1), unnormalised).cause_kind == "unknown"


def test_a_mask_on_one_side(compare):
    finding = compare(attention(), attention(mask=None))
    assert (finding.cause_kind, finding.cause) == ("mask", "left applies a mask here and right does not")
    assert finding.source["left"][0].op == "masked_fill"


def test_a_mask_at_the_very_end_is_no_cause_since_the_other_side_may_apply_its_own_next(compare):
    finding = compare(lambda ops, x, w: ops.matmul(x, w), lambda ops, x, w: ops.where(FUTURE, 0, ops.matmul(x, w)))
    assert (finding.cause_kind, finding.source["right"][0].op) == ("unknown", "where")


def test_zeros_are_found_although_all_other_numbers_stay_shared(compare):
    def losing(ops, x, w):
        gate = ops.where(FUTURE, 0, ops.silu(x))  # here
        return ops.mul(gate, w)

    assert rank(compare(lambda ops, x, w: ops.swiglu(x, w), losing)) == 1


def test_another_mask_is_not_called_a_missing_one_and_its_line_is_given(compare):
    def shifted(ops, x, w):
        mask = ops.roll(FUTURE, 1, 0)  # here
        return attention(mask=mask)(ops, x, w)

    finding = compare(attention(), shifted)
    assert finding.cause_kind == "unknown" and rank(finding) in (1, 2)


def test_a_factor_is_followed_to_where_it_matters(compare):
    def scaled_early(ops, x, w):
        query = ops.mul(x, 0.5)  # here
        return ops.matmul(ops.softmax(ops.masked_fill(ops.matmul(query, w), FUTURE)), x)

    finding = compare(attention(), scaled_early)
    assert (finding.cause, rank(finding)) == ("the input of softmax on right is 2 times that on left", 1)


def test_the_wrong_tensor_as_a_residual(compare):
    finding = compare(lambda ops, x, w: ops.add(mlp(ops, x, w), x), lambda ops, x, w: ops.add(mlp(ops, x, w), w))
    assert (finding.cause_kind, finding.cause) == ("operand", "add takes input 0 on left, input 1 on right")


def test_a_cast_on_one_side(compare):
    def narrowed(ops, x, w):
        rounded = ops.cast(w, "float16")  # here
        return mlp(ops, x, ops.cast(rounded, "float64"))

    finding = compare(mlp, narrowed)
    assert (finding.cause, rank(finding)) == ("a cast to float16 on right only", 1)


def test_numbers_in_the_wrong_order_lead_to_the_move(compare):
    def joined(ops, x, w):
        return ops.matmul(ops.silu(ops.cat([x, w])), w)

    def swapped(ops, x, w):
        both = ops.cat([w, x])  # here
        return ops.matmul(ops.silu(both), w)

    def swapped_columns(ops, x, w):
        both = ops.flip(ops.cat([x, w]), 1)  # here
        return ops.matmul(ops.silu(both), w)

    assert rank(compare(joined, swapped)) in (1, 2, 3)
    assert rank(compare(joined, swapped_columns)) == 1


def test_one_wrong_element_is_enough(compare):
    def disturbed(ops, x, w):
        y = mlp(ops, x, w)
        return ops.add(y, np.where(np.arange(576).reshape(24, 24) == 7, 1.234567e-7, 0))  # here

    assert compare(mlp, disturbed).source["right"][0].op == "add"


def test_a_nan_leads_to_the_operation_that_made_it(compare):
    def unguarded(ops, x, w):
        gate = ops.matmul(x, ops.mul(w, 1.5))
        with np.errstate(invalid="ignore"):
            root = ops.sqrt(gate)  # here
        return ops.mul(root, x)

    assert rank(compare(mlp, unguarded)) == 1


def test_large_results_are_thinned_alike_on_both_sides(compare, monkeypatch, trace_of, matrices):
    monkeypatch.setattr(graph, "MOST_VALUES", 200)
    assert all(each.values.size <= 200 for each in trace_of(mlp, *matrices).operations)
    finding = compare(mlp, mlp_with_gelu)
    assert (rank(finding, "left"), rank(finding)) == (1, 1)


def test_the_oldest_values_make_room(monkeypatch, trace_of, matrices):
    monkeypatch.setattr(graph, "_MOST_BYTES", 2 * 24 * 24 * 8)
    operations = trace_of(mlp, *matrices).operations
    assert [each.values is not None for each in operations] == [False] * 3 + [True] * 2


def test_unequal_bits_from_a_kernel_and_from_the_code_are_told_apart(compare):
    kernel = compare(lambda ops, x, w: ops.matmul(x, w), lambda ops, x, w: ops.bmm(x, w), dtype="float32")
    assert kernel.bits.kind == "kernel" and "the same matmul" in kernel.bits.first_operation

    def early(ops, x, w):
        return ops.mul(ops.mul(x, 0.3), w)

    def late(ops, x, w):
        product = ops.mul(x, w)  # here
        return ops.mul(product, 0.3)

    code = compare(early, late, dtype="float32")
    assert (code.bits.kind, code.cause_kind, rank(code)) == ("code", "rounding", 1)


def test_a_trace_keeps_only_what_its_ends_need_and_a_damaged_one_is_refused(trace_of, matrices, tmp_path):
    def with_a_dead_end(ops, x, w):
        ops.relu(x)
        return mlp(ops, x, w)

    trace = trace_of(with_a_dead_end, *matrices)
    for number in (0, 1):
        write_trace(tmp_path, number, trace)
    read = read_trace(tmp_path)
    assert [each.name for each in read.operations] == ["input 0", "input 1", "matmul", "silu", "mul"] * 2
    assert read.ends == {Key(1, 0, "output", "block"): [4, 9]}
    assert (read.operations[9].operands, read.operations[9].lines) == ((8, 5), trace.operations[-1].lines)
    assert np.array_equal(read.operations[9].values, trace.operations[-1].values)

    file = tmp_path / "operations.rank1.npz"
    file.write_bytes(file.read_bytes()[:-40])
    with pytest.raises(AlignError, match=r"operations\.rank1\.npz: not a trace"):
        read_trace(tmp_path)
