#include "nest.h"

void nest_dfc4f00271ca328d(const i64 *args, const Tile *tile) {
    i64 *const p0 = (i64 *)args[0];
    f64 *const p1 = (f64 *)args[1];
    f32 *const p2 = (f32 *)args[2];
    f32 *const p3 = (f32 *)args[3];
    f32 *const p4 = (f32 *)args[4];
    const i64v v1 = load_one_i64(p0 + (0));
    const f64v v2 = load_one_f64(p1 + (0));
    const f32v v3 = cast_f64_f32(v2);
    const i64 v4 = tile->end;
    for (i64 i0 = tile->begin; i0 < v4; i0++) {
        i64 i1 = 0;
        if (i1 < 3) {
            const f32v v5 = load_part_f32(p2 + (3*i0 + i1), 0, 3);
            const f32v v6 = uniform_f32(p0[0], 3*i0 + i1);
            const b8v v7 = le_f32(splat_f32(0.25), v6);
            const f32v v8 = cast_b8_f32(v7);
            const f32v v9 = mul_f32(v8, splat_f32(1.3333333333333333));
            const f32v v10 = mul_f32(v5, v9);
            const b8v v11 = lt_f32(splat_f32(0.0), v10);
            const f32v v12 = load_part_f32(p3 + (i1), 0, 3);
            const f32v v13 = mul_f32(v12, v10);
            const f32v v14 = select_f32(v11, v10, v13);
            const f32v v15 = mul_f32(v14, v3);
            store_part_f32(p4 + (3*i0 + i1), v15, 3);
        }
    }
}

void nest_278957fbbe01abdb(const i64 *args, const Tile *tile) {
    f32 *const p0 = (f32 *)args[0];
    f32 *const p1 = (f32 *)args[1];
    f32v fold0 = splat_f32(0.0);
    i64 i0 = 0;
    if (i0 < 6) {
        const f32v v1 = load_part_f32(p0 + (i0), 0, 6);
        const f32v v2 = mul_f32(v1, v1);
        fold0 = add_f32(fold0, select_f32(lanes_between(0, 6), v2, splat_f32(0.0)));
    }
    const f32v v3 = fold_add_f32(fold0);
    *(p1 + (0)) = pack_f32(v3)[0];
}

void nest_b90fc581a4daec19(const i64 *args, const Tile *tile) {
    f32 *const p0 = (f32 *)args[0];
    f32 *const p1 = (f32 *)args[1];
    f32v fold0 = splat_f32(0.0);
    i64 i0 = 0;
    for (; i0 + LANES <= 9; i0 += LANES) {
        const f32v v1 = load_f32(p0 + (i0));
        fold0 = add_f32(fold0, v1);
    }
    if (i0 < 9) {
        const f32v v2 = load_part_f32(p0 + (i0), 0, 1);
        fold0 = add_f32(fold0, select_f32(lanes_between(0, 1), v2, splat_f32(0.0)));
    }
    const f32v v3 = fold_add_f32(fold0);
    *(p1 + (0)) = pack_f32(v3)[0];
}

void nest_4335a08a4ef5b3c9(const i64 *args, const Tile *tile) {
    f32 *const p0 = (f32 *)args[0];
    f32 *const p1 = (f32 *)args[1];
    f32 *const p2 = (f32 *)args[2];
    const f32v v1 = load_one_f32(p0 + (0));
    const f32v v2 = load_one_f32(p1 + (0));
    const f32v v3 = add_f32(v1, v2);
    const i64 v4 = tile->end;
    i64 i0 = tile->begin;
    for (; i0 + LANES <= v4; i0 += LANES) {
        *(p2 + (0)) = pack_f32(v3)[0];
    }
    if (i0 < v4) {
        const int left = v4 - i0;
        *(p2 + (0)) = pack_f32(v3)[0];
    }
}

void nest_f6eb79938cd38ef3(const i64 *args, const Tile *tile) {
    f32 *const p0 = (f32 *)args[0];
    const i64 v1 = tile->end;
    i64 i0 = tile->begin;
    for (; i0 + LANES <= v1; i0 += LANES) {
        store_f32(p0 + (i0), splat_f32(0.0));
    }
    if (i0 < v1) {
        const int left = v1 - i0;
        store_part_f32(p0 + (i0), splat_f32(0.0), left);
    }
}

void nest_647e90ac6815b8d0(const i64 *args, const Tile *tile) {
    i64 *const p0 = (i64 *)args[0];
    f32 *const p1 = (f32 *)args[1];
    f32 *const p2 = (f32 *)args[2];
    for (i64 i0 = 0; i0 < 4; i0++) {
        const b8v v1 = splat_b8(is_within(i0, 2));
        i64 i1 = 0;
        if (i1 < 3) {
            const i64v v2 = load_part_i64(p0 + (3*i0 + i1), 0, 3);
            i64v v3 = {0};
            for (int lane = 0; lane < 3; lane++) {
                v3[lane] = checked_index(tile, v2[lane], 4, 0, 0);
            }
            const f32v v4 = load_part_f32(p1 + (3*(i0) + i1), 0, least(3, is_within(i0, 2) * LANES));
            const f32v v5 = mul_f32(v4, splat_f32(2.0));
            const f32v v6 = select_f32(v1, v5, splat_f32(0.0));
            i64v v7 = {0};
            for (int lane = 0; lane < 3; lane++) {
                v7[lane] = 3*v3[lane] + (i1 + lane);
            }
            scatter_f32(p2, v7, v6, lanes_between(0, 3));
        }
    }
}

void nest_93d95915dc81f21a(const i64 *args, const Tile *tile) {
    i64 *const p0 = (i64 *)args[0];
    f32 *const p1 = (f32 *)args[1];
    f32 *const p2 = (f32 *)args[2];
    const i64v v1 = load_one_i64(p0 + (0));
    const i64 v2 = tile->end;
    i64 i0 = tile->begin;
    for (; i0 + LANES <= v2; i0 += LANES) {
        const f32v v3 = load_f32(p1 + (i0));
        const f32v v4 = uniform_f32(p0[0], i0);
        const b8v v5 = le_f32(splat_f32(0.25), v4);
        const f32v v6 = cast_b8_f32(v5);
        const f32v v7 = mul_f32(v6, splat_f32(1.3333333333333333));
        const f32v v8 = mul_f32(v3, v7);
        store_f32(p2 + (i0), v8);
    }
    if (i0 < v2) {
        const int left = v2 - i0;
        const f32v v9 = load_part_f32(p1 + (i0), 0, left);
        const f32v v10 = uniform_f32(p0[0], i0);
        const b8v v11 = le_f32(splat_f32(0.25), v10);
        const f32v v12 = cast_b8_f32(v11);
        const f32v v13 = mul_f32(v12, splat_f32(1.3333333333333333));
        const f32v v14 = mul_f32(v9, v13);
        store_part_f32(p2 + (i0), v14, left);
    }
}

void nest_43da39129421fe2c(const i64 *args, const Tile *tile) {
    f64 *const p0 = (f64 *)args[0];
    f32 *const p1 = (f32 *)args[1];
    f32 *const p2 = (f32 *)args[2];
    f32 *const p3 = (f32 *)args[3];
    const f64v v1 = load_one_f64(p0 + (0));
    const f32v v2 = cast_f64_f32(v1);
    const i64 v3 = tile->end;
    i64 i0 = tile->begin;
    for (; i0 + LANES <= v3; i0 += LANES) {
        f32v fold0 = splat_f32(0.0);
        for (i64 i1 = 0; i1 < 4; i1++) {
            const f32v v4 = load_f32(p1 + (3*i1 + i0));
            const b8v v5 = lt_f32(splat_f32(0.0), v4);
            const f32v v6 = load_f32(p2 + (3*i1 + i0));
            const f32v v7 = mul_f32(v6, v2);
            const f32v v8 = mul_f32(v4, v7);
            const f32v v9 = select_f32(v5, splat_f32(0.0), v8);
            fold0 = add_f32(fold0, v9);
        }
        const f32v v10 = fold0;
        store_f32(p3 + (i0), v10);
    }
    if (i0 < v3) {
        const int left = v3 - i0;
        f32v fold0 = splat_f32(0.0);
        for (i64 i1 = 0; i1 < 4; i1++) {
            const f32v v11 = load_part_f32(p1 + (3*i1 + i0), 0, left);
            const b8v v12 = lt_f32(splat_f32(0.0), v11);
            const f32v v13 = load_part_f32(p2 + (3*i1 + i0), 0, left);
            const f32v v14 = mul_f32(v13, v2);
            const f32v v15 = mul_f32(v11, v14);
            const f32v v16 = select_f32(v12, splat_f32(0.0), v15);
            fold0 = add_f32(fold0, v16);
        }
        const f32v v17 = fold0;
        store_part_f32(p3 + (i0), v17, left);
    }
}

void nest_1ac515e87f681b6b(const i64 *args, const Tile *tile) {
    f32 *const p0 = (f32 *)args[0];
    const f32v v1 = load_one_f32(p0 + (0));
    const f32v v2 = add_f32(v1, splat_f32(1.0));
    const i64 v3 = tile->end;
    i64 i0 = tile->begin;
    for (; i0 + LANES <= v3; i0 += LANES) {
        *(p0 + (0)) = pack_f32(v2)[0];
    }
    if (i0 < v3) {
        const int left = v3 - i0;
        *(p0 + (0)) = pack_f32(v2)[0];
    }
}

void nest_ac19898b9a3e146d(const i64 *args, const Tile *tile) {
    f64 *const p0 = (f64 *)args[0];
    f64 *const p1 = (f64 *)args[1];
    f64 *const p2 = (f64 *)args[2];
    f64 *const p3 = (f64 *)args[3];
    f64 *const p4 = (f64 *)args[4];
    f64 *const p5 = (f64 *)args[5];
    f32 *const p6 = (f32 *)args[6];
    f32 *const p7 = (f32 *)args[7];
    f32 *const p8 = (f32 *)args[8];
    f32 *const p9 = (f32 *)args[9];
    const f64v v1 = load_one_f64(p0 + (0));
    const f32v v2 = cast_f64_f32(v1);
    const f32v v3 = abs_f32(v2);
    const b8v v4 = lt_f32(v3, splat_f32(0.5));
    const f32v v5 = sub_f32(v2, splat_f32(1.0));
    const f32v v6 = select_f32(v4, v2, v5);
    const f64v v7 = load_one_f64(p1 + (0));
    const f32v v8 = cast_f64_f32(v7);
    const f64v v9 = load_one_f64(p2 + (0));
    const f32v v10 = cast_f64_f32(v9);
    const f64v v11 = load_one_f64(p3 + (0));
    const f32v v12 = cast_f64_f32(v11);
    const f64v v13 = load_one_f64(p4 + (0));
    const f32v v14 = cast_f64_f32(v13);
    const f64v v15 = load_one_f64(p5 + (0));
    const f32v v16 = cast_f64_f32(v15);
    const i64 v17 = tile->end;
    i64 i0 = tile->begin;
    for (; i0 + LANES <= v17; i0 += LANES) {
        const f32v v18 = load_f32(p6 + (i0));
        const f32v v19 = load_f32(p7 + (i0));
        const f32v v20 = sub_f32(v18, v19);
        const f32v v21 = select_f32(v4, v19, v18);
        const f32v v22 = fma_f32(v6, v20, v21);
        const f32v v23 = load_f32(p8 + (i0));
        const f32v v24 = mul_f32(v23, v8);
        const f32v v25 = mul_f32(v18, v10);
        const f32v v26 = mul_f32(v25, v18);
        const f32v v27 = add_f32(v24, v26);
        const f32v v28 = load_f32(p9 + (i0));
        const f32v v29 = mul_f32(v22, v12);
        const f32v v30 = sqrt_f32(v27);
        const f32v v31 = div_f32(v30, v14);
        const f32v v32 = add_f32(v31, v16);
        const f32v v33 = div_f32(v29, v32);
        const f32v v34 = add_f32(v28, v33);
        store_f32(p7 + (i0), v22);
        store_f32(p8 + (i0), v27);
        store_f32(p9 + (i0), v34);
    }
    if (i0 < v17) {
        const int left = v17 - i0;
        const f32v v35 = load_part_f32(p6 + (i0), 0, left);
        const f32v v36 = load_part_f32(p7 + (i0), 0, left);
        const f32v v37 = sub_f32(v35, v36);
        const f32v v38 = select_f32(v4, v36, v35);
        const f32v v39 = fma_f32(v6, v37, v38);
        const f32v v40 = load_part_f32(p8 + (i0), 0, left);
        const f32v v41 = mul_f32(v40, v8);
        const f32v v42 = mul_f32(v35, v10);
        const f32v v43 = mul_f32(v42, v35);
        const f32v v44 = add_f32(v41, v43);
        const f32v v45 = load_part_f32(p9 + (i0), 0, left);
        const f32v v46 = mul_f32(v39, v12);
        const f32v v47 = sqrt_f32(v44);
        const f32v v48 = div_f32(v47, v14);
        const f32v v49 = add_f32(v48, v16);
        const f32v v50 = div_f32(v46, v49);
        const f32v v51 = add_f32(v45, v50);
        store_part_f32(p7 + (i0), v39, left);
        store_part_f32(p8 + (i0), v44, left);
        store_part_f32(p9 + (i0), v51, left);
    }
}
