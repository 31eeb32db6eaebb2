import dataclasses

import numpy as np
import pytest

from alignment.dump.dtypes import decode, encode
from alignment.dump.keys import Key
from alignment.dump.model import Dump, Tensor
from alignment.pairing.pairer import Held, Pairer
from alignment.pairing.sites import Layout, Site, Split

RNG = np.random.default_rng(0)


def random(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def source_of(arrays):
    return {name: Tensor.of(Key(1, None, "weight", name), array) for name, array in arrays.items()}


def held_of(arrays, **fields):
    return [
        Held(name, array.dtype.name, array.shape, array.copy, [Site(name, name)], **fields)
        for name, array in arrays.items()
    ]


def written(pairs):
    """What a recorder would write for (array, sites) pairs. NaN where no piece lies."""
    wholes = {}
    for array, sites in pairs:
        for site in sites:
            piece = site.layout.select(array)
            place = site.layout.place(piece.shape)
            whole = wholes.setdefault(site.name, np.full(place.whole if place else piece.shape, np.nan))
            box = tuple(slice(a, a + n) for a, n in zip(place.offset, piece.shape, strict=True)) if place else ...
            assert np.isnan(whole[box]).all(), f"{site.name} is written twice"
            whole[box] = piece
    return wholes


def place(theirs, ours, reference=None, **fields):
    pairer = Pairer(source_of(theirs), reference)
    placed = pairer.place(held_of(ours, **fields))
    return pairer, written(zip(ours.values(), (each.sites for each in placed), strict=True))


def differing(theirs, ours, **fields):
    found = place(theirs, ours, **fields)[1]
    assert found.keys() == theirs.keys()
    return {name for name in theirs if not np.array_equal(found[name], theirs[name])}


def tap(pairer, name, array, kind="output", micro=0):
    sites = pairer.sites(Key(1, micro, kind, name), Site(name, name), array.copy, array.shape)
    return written([(array, sites)])


def moe(block="mlp", members=("gate_proj", "up_proj", "down_proj"), bias="gate.e_score_correction_bias"):
    rng, arrays = np.random.default_rng(1), {}
    for layer in range(2):
        at = f"model.layers.{layer}"
        arrays[f"{at}.input_layernorm.weight"] = np.ones(8, np.float32)
        arrays[f"{at}.{block}.gate.weight"] = rng.standard_normal((3, 8), np.float32)
        arrays[f"{at}.{block}.{bias}"] = np.zeros(3, np.float32)
        for expert in range(3):
            for member in members:
                arrays[f"{at}.{block}.experts.{expert}.{member}.weight"] = rng.standard_normal((8, 8), np.float32)
    return arrays


def minimax():
    return moe("block_sparse_moe", ("w1", "w3", "w2"), "e_score_correction_bias")


def swap(arrays, one, other):
    for name in [name for name in arrays if one in name]:
        partner = name.replace(one, other)
        arrays[name], arrays[partner] = arrays[partner], arrays[name]
    return arrays


def test_modules_are_named_from_their_parameters():
    assert not differing(minimax(), moe())
    pairer, _ = place(minimax(), moe())
    for step in ("", ".gate", ".experts", ".experts.2", ".act#2"):
        assert pairer.name(f"model.layers.1.mlp{step}") == f"model.layers.1.block_sparse_moe{step}"
    assert pairer.name("model.layers.1.mlp.experts.0.up_proj") == "model.layers.1.block_sparse_moe.experts.0.w3"
    for name in ("model.layers.1", "model.layers.4.shared_head.head", "lm_head", "loss.per_token", "mix#2"):
        assert pairer.name(name) == name


@pytest.mark.parametrize("theirs", [moe, minimax])
@pytest.mark.parametrize(
    ("one", "other", "count"),
    [
        ("1.mlp.experts.0", "1.mlp.experts.2", 6),
        ("layers.0", "layers.1", 20),
        ("1.mlp.experts.1.gate", "1.mlp.experts.1.up", 2),
    ],
)
def test_a_swap_is_not_discovered_away(theirs, one, other, count):
    assert len(differing(theirs(), swap(moe(), one, other))) == count


def test_members_swapped_in_every_layer_under_equal_names_differ():
    assert len(differing(moe(), swap(moe(), "gate_proj", "up_proj"))) == 12


@pytest.mark.parametrize("theirs", [moe, minimax])
@pytest.mark.parametrize("change", [np.transpose, np.negative, np.zeros_like])
def test_a_changed_weight_keeps_its_place(theirs, change):
    ours, name = moe(), "model.layers.1.mlp.experts.1.up_proj.weight"
    ours[name] = change(ours[name])
    assert differing(theirs(), ours) == {list(theirs())[list(ours).index(name)]}


def test_a_transpose_that_all_share_is_a_convention_unless_the_framework_says_otherwise():
    ours = {name: array.T if "up_proj" in name else array for name, array in moe().items()}
    assert not differing(moe(), ours)
    assert len(differing(moe(), ours, oriented=True)) == len(differing(moe(), ours, fixed=True)) == 6


FUSIONS = {
    "concatenated": np.arange(16),
    "by group": np.array([0, 1, 2, 3, 8, 9, 12, 13, 4, 5, 6, 7, 10, 11, 14, 15]),
    "interleaved": np.array([0, 1, 8, 12, 2, 3, 9, 13, 4, 5, 10, 14, 6, 7, 11, 15]),
}


def attention(order, bias):
    apart, fused = {}, {}
    for layer in range(2):
        weight, offsets = random(16, 6), bias(16).astype(np.float32)
        fused |= {f"h.{layer}.qkv.weight": weight[order], f"h.{layer}.qkv.bias": offsets[order]}
        for member, rows in {"q": slice(8), "k": slice(8, 12), "v": slice(12, 16)}.items():
            apart |= {f"l.{layer}.{member}.weight": weight[rows], f"l.{layer}.{member}.bias": offsets[rows]}
        apart[f"l.{layer}.o.weight"] = fused[f"h.{layer}.out.weight"] = random(6, 8)
    return apart, fused


@pytest.mark.parametrize("order", FUSIONS.values(), ids=FUSIONS)
@pytest.mark.parametrize("bias", [random, np.zeros])
def test_a_fused_linear_on_either_side(order, bias):
    apart, fused = attention(order, bias)
    assert not differing(apart, fused)
    assert not differing(fused, apart)
    assert not differing(apart, {name: array.T for name, array in fused.items()})
    output = random(2, 5, 16)
    pairer, _ = place(apart, fused)
    found = tap(pairer, "h.1.qkv", output[..., order])
    assert np.array_equal(np.concatenate([found[f"l.1.{member}"] for member in "qkv"], -1), output)
    assert not tap(pairer, "h.1.qkv", output, "input")
    pairer, _ = place(fused, apart)
    members = dict(zip("qkv", np.split(output, [8, 12], -1), strict=True))
    sites = [pairer.sites(Key(1, 0, "output", f"l.0.{m}"), Site(f"l.0.{m}"), members[m].copy) for m in members]
    assert np.array_equal(written(zip(members.values(), sites, strict=True))["h.0.qkv"], output[..., order])


@pytest.mark.parametrize("rows", [slice(5, 6), slice(12, 16), slice(None)])
def test_a_fault_in_a_fused_weight_is_placed(rows):
    apart, fused = attention(FUSIONS["concatenated"], np.zeros)
    fused["h.1.qkv.weight"][rows] *= 2
    hit = {f"l.1.{member}.weight" for member in ("q" * 8 + "k" * 4 + "v" * 4)[rows]}
    assert differing(apart, fused) == hit


def test_a_name_map_that_splits_at_the_wrong_places_is_corrected():
    apart, fused = attention(FUSIONS["by group"], np.zeros)
    weight, rows = fused["h.0.qkv.weight"], {"q": slice(8), "k": slice(8, 12), "v": slice(12, 16)}
    sites = [Site(f"l.0.{m}.weight", layout=Layout(lambda array, at=at: array[at])) for m, at in rows.items()]
    (placed,) = Pairer(source_of(apart)).place([Held("qkv", "float32", weight.shape, weight.copy, sites)])
    found = written([(weight, placed.sites)])
    assert len(found) == 3
    assert all(np.array_equal(array, apart[name]) for name, array in found.items())


def stacked(arrays):
    result = {name: array for name, array in arrays.items() if "experts" not in name}
    for at in (f"model.layers.{layer}.mlp.experts" for layer in range(2)):
        gate, up, down = (
            np.stack([arrays[f"{at}.{expert}.{member}_proj.weight"].T for expert in range(3)])
            for member in ("gate", "up", "down")
        )
        result |= {f"{at}.w_in": np.concatenate([gate, up], -1), f"{at}.w_out": down}
    return result


def test_stacked_experts_on_either_side():
    assert not differing(moe(), stacked(moe()))
    assert not differing(stacked(moe()), moe())
    swapped = swap(moe(), "1.mlp.experts.0", "1.mlp.experts.1")
    assert len(differing(moe(), stacked(swapped))) == 6
    assert len(differing(stacked(moe()), swapped)) == len(differing(stacked(moe()), stacked(swapped))) == 2


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("declared", [False, True])
def test_shards_in_a_narrower_dtype(axis, declared):
    whole, pieces = random(12, 10), []
    rounded = decode(encode(whole, "bfloat16"), "bfloat16")
    for rank, shard in enumerate(np.split(rounded, 2, axis)):
        site = Site("fc.weight", layout=Layout(splits=(Split(axis, rank, 2),) * declared))
        pairer = Pairer(source_of({"proj.weight": whole}))
        pieces.append((shard, pairer.place([Held("fc", "bfloat16", shard.shape, shard.copy, [site])])[0].sites))
        assert pairer.name("fc") == "proj"
    assert np.array_equal(written(pieces)["proj.weight"], rounded)


@pytest.mark.parametrize("theirs", [moe, minimax])
@pytest.mark.parametrize("number", ["0", "1"])
def test_a_pipeline_stage_takes_only_its_own_layer(theirs, number):
    ours = {name.replace("layers.1", f"layers.{number}"): array for name, array in moe().items() if "layers.1" in name}
    _, found = place(theirs(), ours)
    assert found.keys() == {name for name in theirs() if "layers.1" in name}
    assert all(np.array_equal(array, theirs()[name]) for name, array in found.items())


def test_a_tied_head_keeps_its_name():
    table = random(10, 4)
    pairer, found = place({"model.embed_tokens.weight": table}, {"lm_head.weight": table})
    assert list(found) == ["model.embed_tokens.weight"]
    assert pairer.name("lm_head") == "lm_head"
    both = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    assert place({"model.embed_tokens.weight": table}, both)[1].keys() == both.keys()


def test_lora_adapters_are_placed_by_their_modules():
    peft, paddle, first = {}, {}, random(2, 6)
    for at in (f"model.layers.{layer}.{module}" for layer in range(3) for module in ("o_proj", "down_proj")):
        peft[f"base_model.model.{at}.base_layer.weight"] = paddle[f"{at}.weight"] = random(6, 6)
        for name, array in {"lora_A": first, "lora_B": np.zeros((6, 2), np.float32)}.items():
            peft[f"base_model.model.{at}.{name}.default.weight"], paddle[f"{at}.{name}"] = array, array.T
    for theirs, ours in ((paddle, peft), (peft, paddle)):
        placed = Pairer(source_of(dict(sorted(theirs.items())))).place(held_of(ours))
        assert [each.sites[0].name for each in placed] == list(theirs)
        assert not differing(theirs, ours)
    assert place(paddle, peft)[0].name("base_model.model.model.layers.1.o_proj") == "model.layers.1.o_proj"
    assert place(peft, paddle)[0].name("model.layers.1.o_proj") == "base_model.model.model.layers.1.o_proj"


def test_equal_values_are_placed_by_names_and_then_by_order():
    ones, zeros, first, second = np.ones(4), np.zeros(4), random(4, 4), random(4, 4)
    theirs = {"net.0.weight": first, "net.0.bias": zeros, "net.1.weight": second, "net.1.bias": zeros}
    ours = {"net.1.weight": first, "net.1.bias": zeros, "net.3.weight": second, "net.3.bias": zeros}
    theirs |= {"norm.weight": ones, "norm.bias": zeros, "before.g": ones, "after.g": ones}
    ours |= {"norm.scale": ones, "norm.bias": zeros, "n1.weight": ones, "n2.weight": ones}
    assert [each.sites[0].name for each in Pairer(source_of(theirs)).place(held_of(ours))] == list(theirs)


def test_what_is_unpaired_never_takes_a_paired_name():
    weight = random(4, 5)
    pairer, found = place({"b.weight": weight}, {"a.weight": weight, "b.weight": random(3, 3)})
    assert len(found) == 2
    assert np.array_equal(found["b.weight"], weight)
    assert pairer.name("a") == "b" != pairer.name("b")


def reference_of(weights, outputs):
    tensors = {tensor.key: tensor for tensor in source_of(weights).values()}
    for (micro, name), array in outputs.items():
        tensors[Key(1, micro, "output", name)] = Tensor.of(Key(1, micro, "output", name), array)
    return Dump(None, tensors)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.swapaxes(0, 1),
        lambda x: x.reshape(-1, 8),
        lambda x: x.swapaxes(0, 1).reshape(-1, 8),
        lambda x: x.reshape(*x.shape[:2], 2, 4).swapaxes(1, 2),
        lambda x: x.swapaxes(1, 2),
    ],
)
@pytest.mark.parametrize("fault", [1, 1.2])
def test_axes_are_found_by_value_and_hold_for_other_lengths(arrange, fault):
    weight, outputs = random(8, 8), [random(3, 3, 8), random(3, 5, 8)]
    reference = reference_of({"fc.weight": weight}, {(micro, "fc"): each for micro, each in enumerate(outputs)})
    pairer, _ = place({"fc.weight": weight}, {"proj.weight": weight}, reference)
    for micro, output in enumerate(outputs):
        assert np.array_equal(tap(pairer, "proj", arrange(output * fault), micro=micro)["fc"], output * fault)


def test_the_same_name_and_shape_is_neither_read_nor_rearranged():
    weights, output = {"fc.weight": random(4, 4)}, random(4, 4)
    pairer, _ = place(weights, weights, reference_of(weights, {(0, "fc"): output}))
    assert pairer.sites(Key(1, 0, "output", "fc"), Site("fc"), pytest.fail, (4, 4)) == [Site("fc")]


def test_a_module_without_parameters_pairs_only_by_a_value_that_occurs_once():
    theirs, once, twice = {"a.fc.weight": random(4, 4), "a.out.weight": random(4, 4)}, random(2, 4), random(2, 4)
    reference = reference_of(theirs, {(0, "a.act"): once, (0, "a.fc"): twice, (0, "a.drop"): twice})
    pairer, _ = place(theirs, {name.replace("a.", "b."): array for name, array in theirs.items()}, reference)
    assert list(tap(pairer, "b.gelu", once)) == ["a.act"]
    assert list(tap(pairer, "b.again", once)) == ["a.again"]
    assert list(tap(pairer, "b.identity", twice)) == ["a.identity"]


def test_a_second_pairer_leaves_the_pieces_of_the_first_where_they_are():
    apart, fused = attention(FUSIONS["by group"], np.zeros)
    first = Pairer(source_of(fused)).place(held_of(apart))
    changed = apart | {"l.1.k.weight": -apart["l.1.k.weight"]}
    held = [dataclasses.replace(each, sites=at.sites) for each, at in zip(held_of(changed), first, strict=True)]
    second = Pairer(source_of(fused)).place(held)
    found = written(zip(changed.values(), (each.sites for each in second), strict=True))
    assert found.keys() == fused.keys()
    assert [name for name in fused if not np.array_equal(found[name], fused[name])] == ["h.1.qkv.weight"]


def test_the_members_of_a_linear_that_the_reference_fuses_get_its_axes():
    (apart, fused), output = attention(FUSIONS["concatenated"], np.zeros), random(3, 3, 16)
    pairer, _ = place(fused, apart, reference_of(fused, {(0, "h.0.qkv"): output.reshape(9, 16)}))
    members = dict(zip("qkv", np.split(output.swapaxes(0, 1), [8, 12], -1), strict=True))
    sites = [pairer.sites(Key(1, 0, "output", f"l.0.{m}"), Site(f"l.0.{m}"), members[m].copy) for m in members]
    assert np.array_equal(written(zip(members.values(), sites, strict=True))["h.0.qkv"], output.reshape(9, 16))


@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_held_each_element_is_written_once(seed):
    rng = np.random.default_rng(seed)

    def array():
        shape = rng.choice([0, 1, 2, 3, 4, 4, 4, 6, 6], rng.choice([0, 1, 1, 2, 2, 2, 3, 4]))
        values = (np.zeros(shape), np.full(shape, np.nan), rng.integers(3, size=shape), rng.standard_normal(shape))
        return np.asarray(values[min(3, rng.integers(7))])

    def name():
        return ".".join([*rng.choice(["a", "b", "0", "1"], rng.integers(3)), rng.choice(["weight", "bias", "w"])])

    def altered(each):
        lines = (each[::-1], each[:2]) if each.ndim else ()
        options = (each, each, each.T, each[None], np.stack([each, each + 1]), array(), *lines)
        return options[rng.integers(len(options))]

    for _ in range(100):
        theirs = {name(): array() for _ in range(6)}
        ours = {own if rng.random() < 0.5 else name(): altered(each) for own, each in theirs.items()}
        placed = Pairer(source_of(theirs)).place(held_of(ours))
        positions = [np.arange(each.size).reshape(each.shape) for each in ours.values()]
        written(zip(positions, (each.sites for each in placed), strict=True))
        for whole, each in zip(positions, placed, strict=True):
            pieces = [np.ravel(site.layout.select(whole)) for site in each.sites]
            assert sorted(np.concatenate(pieces)) == list(range(whole.size))


def test_ranks_that_hold_some_of_the_stacked_experts_fill_the_stack():
    whole, pieces = random(4, 5, 6), []
    for shard in np.split(whole, 2):
        pieces.append((shard, Pairer(source_of({"experts.w": whole})).place(held_of({"experts.w": shard}))[0].sites))
    assert np.array_equal(written(pieces)["experts.w"], whole)


def test_a_top_k_is_paired_with_the_one_in_its_router():
    theirs = {"moe.router.weight": random(4, 5), "moe.expert.weight": random(5, 5)}
    reference, key = reference_of(theirs, {}), Key(1, 0, "choice", "moe.router")
    chosen = np.array([[[0, 1], [1, 3], [0, 2]], [[2, 3], [0, 3], [1, 2]]])
    reference.tensors[key] = Tensor.of(key, chosen)
    pairer, _ = place(theirs, {name.replace("moe", "sparse"): array for name, array in theirs.items()}, reference)
    assert np.array_equal(tap(pairer, "sparse", chosen.swapaxes(0, 1).reshape(6, 2), "choice")["moe.router"], chosen)
