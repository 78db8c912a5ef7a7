import numpy as np
import pytest

from tests.support.onnx.text import assert_agrees, kinds, model

MASK = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


def test_an_exported_encoder_layer_takes_any_batch_and_length():
    source = model(
        "int64[n, t] ids, int64[n, t] mask",
        """
        batch = Shape<end=1>(ids)
        length = Shape<start=1>(ids)
        positions = Slice(places, zero, length)
        words = Gather(table, ids)
        x = Add(words, positions)
        split = Concat<axis=0>(batch, length, heads)
        projected = MatMul(x, w)
        parts = Reshape(projected, split)
        q = Transpose<perm=[0, 2, 1, 3]>(parts)
        k = Transpose<perm=[0, 2, 3, 1]>(parts)
        scores = MatMul(q, k)
        seen = Cast<to=9>(mask)
        wide = Unsqueeze(seen, middle)
        masked = Where(wide, scores, lowest)
        weights = Softmax(masked)
        mixed = Einsum<equation="nhqk,nhkd->nqhd">(weights, q)
        merged = Reshape(mixed, flat)
        mean = ReduceMean<axes=[-1]>(merged)
        d = Sub(merged, mean)
        squares = Pow(d, two)
        variance = ReduceMean<axes=[-1]>(squares)
        padded = Add(variance, tiny)
        deviation = Sqrt(padded)
        normed = Div(d, deviation)
        scaled = Mul(normed, g)
        shifted = Add(scaled, g)
        inner = Div(shifted, root)
        curve = Erf(inner)
        gate = Add(curve, one)
        gated = Mul(shifted, gate)
        y = Mul(gated, half)
        """,
        opset=17,
        table=(9, 8),
        places=(16, 8),
        w=(8, 8),
        g=(8,),
        lowest=-1e9,
        zero=[0],
        heads=[2, -1],
        middle=[1, 2],
        flat=[0, 0, 8],
        one=1.0,
        two=2.0,
        half=0.5,
        root=2**0.5,
        tiny=1e-5,
    )
    ids, mask = np.int64([[0, 8, -1, 3, 4], [5, 5, 2, 0, 0]]), MASK.astype(np.int64)
    found = kinds(assert_agrees(source, [ids, mask], [ids[:1, :2], mask[:1, :2]]))
    assert found[-2:] == ["nn.layer_norm", "nn.gelu"] and "prim.concat" not in found


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("abc,cde->abde", [(2, 3, 4), (4, 2, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iij,k->ki", [(3, 3, 2), (4,)]),
        ("ca,c", [(3, 2), (3,)]),
    ],
)
def test_einsum(equation, shapes):
    inputs = ", ".join(f"float{list(shape)} x{at}" for at, shape in enumerate(shapes))
    operands = ", ".join(f"x{at}" for at in range(len(shapes)))
    source = model(inputs, f'y = Einsum<equation="{equation}">({operands})')
    assert_agrees(source, shapes, compiled=False)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(
    "mask", [MASK, np.int32([5, 3]), np.int32([5, 3, 0, 0]), np.stack([MASK] * 5, 1)]
)
def test_fused_self_attention(mask, causal):
    body = f"y = com.microsoft.Attention<num_heads=2, unidirectional={causal}>(x, w, bias, mask)"
    source = model(f"float[2, t, 6] x, int32{list(mask.shape)} mask", body, w=(6, 24), bias=(24,))
    assert_agrees(source, [(2, 5, 6), mask], compiled=False)


def test_fused_self_attention_with_a_past():
    body = 'y, z = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, bias, "", past)'
    source = model(
        "float[n, t, 8] x, float[2, n, 2, p, 4] past", body, "y, z", w=(8, 24), bias=(24,)
    )
    assert_agrees(source, [(1, 3, 8), (2, 1, 2, 4, 4)], [(2, 1, 8), (2, 2, 2, 0, 4)])


def test_multi_head_attention():
    inputs = "float[n, t, 8] q, float[n, s, 8] k, float[n, s, 6] v, int32[n, s] mask"
    body = (
        "y = com.microsoft.MultiHeadAttention<num_heads=2, scale=0.3>(q, k, v, bias, mask, shift)"
    )
    source = model(inputs, body, bias=(22,), shift=(1, 2, 3, 5))
    assert_agrees(source, [(2, 3, 8), (2, 5, 8), (2, 5, 6), MASK], compiled=False)


@pytest.mark.parametrize(
    "options", ["", ", do_rotary=1", ", do_rotary=1, rotary_interleaved=1, local_window_size=2"]
)
def test_group_query_attention_over_a_prompt_and_later_steps(options):
    source = model(
        "float[n, t, 64] q, float[n, t, 32] k, float[n, t, 32] v, int64[n, s] mask,"
        "float[n, 2, p, 16] old_k, float[n, 2, p, 16] old_v",
        f"""
        count = ReduceSum<keepdims=0>(mask, one)
        less = Sub(count, one)
        last = Cast<to=6>(less)
        length = Shape<start=1>(mask)
        total = Cast<to=6>(length)
        y, new_k, new_v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2 {options}>(
            q, k, v, old_k, old_v, last, total {", cos, sin" if options else ""})
        """,
        "y, new_k, new_v",
        one=[1],
        cos=(9, 8),
        sin=(9, 8),
    )
    calls = [
        [(n, t, 64), *[(n, t, 32)] * 2, np.ones((n, past + t), np.int64), *[(n, 2, past, 16)] * 2]
        for n, t, past in [(2, 4, 0), (2, 1, 4), (1, 3, 5)]
    ]
    assert_agrees(source, *calls, compiled=options.endswith("1"))


def test_fused_embedding_and_norms():
    source = model(
        "int32[n, t] ids, int32[n, t] mask",
        """
        x, lengths = com.microsoft.EmbedLayerNormalization(
            ids, mask, words, places, types, g, s, mask)
        a = com.microsoft.BiasGelu(x, g)
        b = com.microsoft.FastGelu(a, s)
        c = com.microsoft.QuickGelu(b)
        d, "", "", total = com.microsoft.SkipLayerNormalization(c, x, g, s, g)
        e = com.microsoft.SkipSimplifiedLayerNormalization(d, total, s)
        f = com.microsoft.RotaryEmbedding<interleaved=1>(e, start, cos, sin)
        y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(f, e)
        """,
        "y, lengths",
        words=(9, 8),
        places=(16, 8),
        types=(2, 8),
        g=(8,),
        s=(8,),
        start=[2],
        cos=(9, 2),
        sin=(9, 2),
    )
    assert_agrees(source, [MASK * 7, MASK])


def test_fused_layers():
    body = """
        a = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 1.0]>(x, w, bias, x)
        flat = Flatten(a)
        y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.2>(flat, v, bias)
    """
    source = model("float[n, 2, 3, 3] x", body, w=(2, 2, 1, 1), v=(18, 2), bias=(2,))
    assert_agrees(source, [(2, 2, 3, 3)], compiled=False)


@pytest.mark.parametrize(
    ("operator", "attributes", "operands"),
    [
        (
            "GroupQueryAttention",
            "num_heads=2, kv_num_heads=2, qk_output=0, sliding_window_cache=0, softcap=0.0, "
            'k_quant_type="NONE", v_quant_type="NONE", kv_cache_bit_width=0, smooth_softmax=-1, '
            "causal=1, do_rotary=0, local_window_size=-1, qk_norm_epsilon=1e-6, scale=0.0",
            'x, x, x, "", "", last, total',
        ),
        (
            "Attention",
            "num_heads=2, do_rotary=0, past_present_share_buffer=0, rotary_embedding_dim=0, "
            "unidirectional=0, mask_filter_value=-10000.0, scale=0.0",
            "x, w, bias",
        ),
        (
            "QAttention",
            "num_heads=2, do_rotary=0, past_present_share_buffer=0, unidirectional=0",
            "q, qw, bias, step, step",
        ),
        (
            "MatMulNBits",
            "K=16, N=1, block_size=16, weight_prepacked=0, bits=4",
            "x, nibbles, steps",
        ),
        (
            "FusedGemm",
            'activation="Relu", activation_alpha=0.0, activation_beta=0.0, activation_gamma=0.0',
            "rows, w",
        ),
    ],
)
def test_contrib_attributes_may_be_spelled_out_at_their_defaults(operator, attributes, operands):
    outputs = "y, keys, values" if operator == "GroupQueryAttention" else "y"
    body = f"""
        q = QuantizeLinear(x, step)
        rows = Flatten<axis=2>(x)
        {outputs} = com.microsoft.{operator}<{attributes}>({operands})
    """
    constants = {"w": (16, 48), "bias": (48,), "step": 0.02, "steps": [0.1]}
    constants |= {"qw": np.eye(16, 48, dtype=np.int8), "last": np.int32([2]), "total": np.int32(3)}
    constants["nibbles"] = np.arange(8, dtype=np.uint8).reshape(1, 1, 8)
    assert_agrees(model("float[1, 3, 16] x", body, **constants), [(1, 3, 16)], compiled=False)
