"""What each pass makes of a small function, as text."""

from passes import assert_text, texts

from torchweft.frontend.tracing.steps import Operands, Recurrence


def test_simplify_drops_dead_and_repeated_nodes():
    found = texts(lambda x: (x.exp(), x.sin() * x.sin())[1], (4,))
    before = """
        exp: f32[4] = aten.exp.default(x0)
        sin: f32[4] = aten.sin.default(x0)
        sin_1: f32[4] = aten.sin.default(x0)
        mul: f32[4] = aten.mul.Tensor(sin, sin_1)
        return [mul]
    """
    after = """
        sin: f32[4] = aten.sin.default(x0)
        mul: f32[4] = aten.mul.Tensor(sin, sin)
        return [mul]
    """
    assert_text(found["capture"], before)
    assert_text(found["simplify"], after)


def test_merge_products_makes_one_deep_product_of_four():
    found = texts(lambda a, b: a @ b + a.sin() @ b + a.cos() @ b + a.exp() @ b, (3, 4), (4, 5))
    assert found["simplify"].count("aten.mm") == 4
    assert found["merge_products"].count("aten.mm") == 1
    assert "f32[3, 16] = aten.t" in found["merge_products"]


def test_a_view_is_only_an_index_and_the_result_is_not_copied():
    found = texts(lambda x: x.t()[1:].sum(0), (4, 6))
    lowered = """
        t0: f32[1, 4] =  # aten.sum.dim_IntList
            fold add(x0[i1, i2 + 1]) over i2 < 5
            v1: f32 = folded()
            v1
        t1: f32[4] =  # aten.sum.dim_IntList
            t0[0, i0]
        return t1
    """
    in_buffers = """
        for i0 < 4, i1 < 5:  # nest, vector i1, tiles cut i0
            fold add(x0[6*i0 + i1 + 1]) over the last 1 loops
            v1: f32 = folded()
            t0[i0]: f32 = v1
        for i0 < 4:  # nest, vector i0, tiles cut i0
            t1[i0]: f32 = t0[i0]
        return t1: f32[4]
    """
    without_copies = """
        for i0 < 4, i1 < 5:  # nest, vector i1, tiles cut i0
            fold add(x0[6*i0 + i1 + 1]) over the last 1 loops
            v1: f32 = folded()
            t1[i0]: f32 = v1
        return t1: f32[4]
    """
    assert_text(found["lower"], lowered)
    assert_text(found["bufferise"], in_buffers)
    assert_text(found["remove_copies"], without_copies)


def test_bufferise_inlines_a_map_unless_a_broadcast_would_repeat_costly_work():
    found = texts(lambda x, y: (x + y).neg() * y.exp(), (64, 32), (32,))
    expected = """
        for i0 < 32:  # nest, vector i0, tiles cut i0
            v0: f32 = exp(x1[i0])
            t2[i0]: f32 = v0
        for i0 < 64, i1 < 32:  # nest, vector i1, tiles cut i0
            v0: f32 = add(x0[32*i0 + i1], x1[i1])
            v1: f32 = neg(v0)
            v2: f32 = mul(v1, t2[i1])
            t4[32*i0 + i1]: f32 = v2
        return t4: f32[64, 32]
    """
    assert_text(found["remove_copies"], expected)


def test_bufferise_stores_a_gather_that_a_broadcast_would_repeat():
    def biased(scores, table, distances):
        return scores + table[distances.long()]

    nests = texts(biased, (8, 5, 5), (9,), (5, 5))["remove_copies"].split("    for ")[1:]
    assert [("indirect" in nest, "x0[" in nest) for nest in nests] == [(True, False), (False, True)]


def test_the_nests_of_a_row_fuse_then_merge_and_their_buffers_become_scratch():
    found = texts(lambda x: (e := x.exp()) / e.sum(1, True), (512, 64))
    fused = """
        for each tile of 512 rows:  # scratch: none
            for i0 < 32768:  # nest, vector i0, tiles cut i0
                v0: f32 = exp(x0[i0])
                t0[i0]: f32 = v0
            for i0 < 512, i1 < 64:  # nest, vector i1, tiles cut i0
                fold add(t0[64*i0 + i1]) over the last 1 loops
                v1: f32 = folded()
                t1[i0]: f32 = v1
            for i0 < 512, i1 < 64:  # nest, vector i1, tiles cut i0
                v0: f32 = div(t0[64*i0 + i1], t1[i0])
                t3[64*i0 + i1]: f32 = v0
        return t3: f32[512, 64]
    """
    merged = """
        for each tile of 512 rows:  # scratch: none
            for i0 < 512, i1 < 64:  # nest, vector i1, tiles cut i0
                v0: f32 = exp(x0[64*i0 + i1])
                t0[64*i0 + i1]: f32 = v0
                fold add(v0) over the last 1 loops
                v3: f32 = folded()
                t1[i0]: f32 = v3
            for i0 < 512, i1 < 64:  # nest, vector i1, tiles cut i0
                v0: f32 = div(t0[64*i0 + i1], t1[i0])
                t3[64*i0 + i1]: f32 = v0
        return t3: f32[512, 64]
    """
    assert_text(found["fuse"], fused)
    assert_text(found["merge_nests"], merged)
    assert_text(found["tile"], merged.replace("scratch: none", "scratch: t0, t1"))


def test_a_sum_over_rows_is_split_and_cannot_fuse_with_what_reads_it():
    expected = """
        for each tile of 512 rows:  # scratch: none
            for i0 < 64, i1 < 512:  # nest, vector i0, tiles cut i1
                fold add(x0[64*i1 + i0]) over the last 1 loops
                v1: f32 = folded()
                v2: f64 = cast(v1)
                t0_parts[i0]: f64 = v2
        for each tile of 64 rows:  # scratch: none
            for i0 < 64, i1 < 2:  # nest, vector i0, tiles cut i0
                fold add(t0_parts[64*i1 + i0]) over the last 1 loops
                v1: f64 = folded()
                v2: f32 = cast(v1)
                t0[i0]: f32 = v2
        for each tile of 512 rows:  # scratch: none
            for i0 < 512, i1 < 64:  # nest, vector i1, tiles cut i0
                v0: f32 = div(x0[64*i0 + i1], t0[i1])
                t2[64*i0 + i1]: f32 = v0
        return t2: f32[512, 64]
    """
    assert_text(texts(lambda x: x / x.sum(0, True), (512, 64))["fuse"], expected)


def test_a_microkernel_fuses_like_any_nest():
    expected = """
        for each tile of 512 rows:  # scratch: t0
            for i0 < 1, i1 < 512, i2 < 32, i3 < 16:  # matmul by rows, vector i2, tiles cut i0, i1
                v0: f32 = mul(x0[16*i1 + i3], x1[32*i3 + i2])
                fold add(v0) over the last 1 loops
                v2: f32 = folded()
                t0[32*i1 + i2]: f32 = v2
            for i0 < 16384:  # nest, vector i0, tiles cut i0
                v0: f32 = neg(t0[i0])
                t2[i0]: f32 = v0
        return t2: f32[512, 32]
    """
    assert_text(texts(lambda x, w: -(x @ w), (512, 16), (16, 32))["tile"], expected)


def test_invariants_and_the_products_of_a_sequence_leave_a_loop():
    def step(carries, slices, invariants):
        return [carries[0] * (slices[0] @ invariants[0].exp())], carries

    def last_state(scan, h, x, w):
        return scan(Recurrence(step, 9, Operands([h], [x], [w])))[0][0]

    expected = """
        exp: f32[3, 3] = aten.exp.default(x2)
        clone_default: f32[9, 2, 3] = aten.clone.default(x1)
        view_default: f32[18, 3] = aten.view.default(clone_default, (18, 3))
        mm: f32[18, 3] = aten.mm.default(view_default, exp)
        view_default_1: f32[9, 2, 3] = aten.view.default(mm, (9, 2, 3))
        def graph(carry0: f32[2, 3], mm: f32[2, 3]):
            mul: f32[2, 3] = aten.mul.Tensor(carry0, mm)
            return [mul]
        scan_1: (f32[2, 3]) = scan(graph, 9, [x0], [view_default_1], [])
        getitem_1: f32[2, 3] = getitem(scan_1, 0)
        clone_default_1: f32[2, 3] = aten.clone.default(getitem_1)
        clone: f32[2, 3] = aten.clone.default(clone_default_1)
        return [clone]
    """
    found = texts(last_state, (2, 3), (9, 2, 3), (3, 3), takes_scan=True)
    assert_text(found["hoist_from_loops"], expected)


def test_a_loops_body_updates_its_carry_in_place_and_moves_along_its_sequences():
    def step(carries, slices, _):
        return [state := carries[0] * slices[0]], [-state]

    def outputs(scan, h, x):
        return scan(Recurrence(step, 9, Operands([h], [x], []), is_reversed=True))[1][0]

    expected = """
        for each tile of 64 rows:  # scratch: none
            for i0 < 64:  # nest, vector i0, tiles cut i0
                t4[i0]: f32 = x0[i0]
        for trip < 9:
            for each tile of 64 rows:  # scratch: none
                for i0 < 64:  # nest, vector i0, tiles cut i0
                    v0: f32 = mul(t4[i0], x1[-64*trip + 512 + i0])
                    t4[i0]: f32 = v0
                    v2: f32 = neg(v0)
                    t7[-64*trip + 512 + i0]: f32 = v2
        return t7: f32[9, 64]
    """
    assert_text(texts(outputs, (64,), (9, 64), takes_scan=True)["schedule_loops"], expected)
