use half::f16;

use super::run;
use crate::isa::half::{narrow, widen};

/// Runs one warp and returns each lane's `%r9`.
fn lanes(body: &str) -> Vec<u32> {
    run(&format!("{body}; st.global.u32 [%rd1], %r9;"), 32, &[0; 32]).unwrap()
}

#[test]
fn arithmetic_follows_the_ptx_manual() {
    for (body, expected) in [
        ("prmt.b32 %r9, 0x33221100, 0xF7665544, 0xF704", 0xFFF7_0044),
        ("lop3.b32 %r9, 0xF0, 0xCC, 0xAA, 0xEA", 0xEA),
        ("dp4a.s32.s32 %r9, 0xFF020304, 0x05FE0101, 100", 98),
        ("dp4a.u32.s32 %r9, 0xFF020304, 0x05FE0101, 100", 1378),
        ("bfe.u32 %r9, 0xABCD, 4, 8", 0xBC),
        ("bfe.s32 %r9, 0xABCD, 4, 8", 0xFFFF_FFBC),
        ("bfi.b32 %r9, 0x123, 0xABCD, 4, 8", 0xA23D),
        ("shl.b32 %r9, 1, 32", 0),
        ("shr.s32 %r9, -8, 40", u32::MAX),
        ("shf.r.wrap.b32 %r9, 0x11223344, 0x55667788, 40", 0x8811_2233),
        ("mul.hi.s32 %r9, -2, 0x40000000", u32::MAX),
        ("add.s64 %rd2, 0xFFFFFFFF, 1; mov.b64 {%r8, %r9}, %rd2", 1),
        ("st.shared.u32 [%r2], 0x80; ld.shared.s8 %r9, [%r2]", 0xFFFF_FF80),
        ("cvt.rn.f16x2.f32 %r9, 0f3F800000, 0fC0000000", 0x3C00_C000),
        ("cvt.rni.s32.f32 %r9, 0f40200000", 2),
        ("cvt.rzi.u32.f32 %r9, 0f40300000", 2),
        ("cvt.rzi.u32.f32 %r9, 0fC0300000", 0),
        ("max.f32 %r9, 0f7FC00000, 0f3F800000", 0x3F80_0000),
        (
            "{ .reg .b16 low, high; mov.b32 {low, high}, 0x12345678; mov.b32 %r9, {high, low}; } mov.b32 %r9, %r9",
            0x5678_1234,
        ),
    ] {
        assert_eq!(lanes(body), [expected; 32], "{body}");
    }
}

#[test]
fn half_precision_matches_the_half_crate() {
    for half in (0..=u16::MAX).map(f16::from_bits).filter(|half| !half.is_nan()) {
        assert_eq!(widen(half.to_bits()).to_bits(), half.to_f32().to_bits());
        for nudge in [0, 1, 0xFFF, 0x1000, 0x1001, 0x2000, 0x40_0000] {
            let value = f32::from_bits(half.to_f32().to_bits() + nudge);
            assert_eq!(narrow(value), if value.is_nan() { 0x7FFF } else { f16::from_f32(value).to_bits() });
        }
    }
    assert!(widen(0xFFFF).is_nan());
}

#[test]
fn shuffles_stay_in_their_segments() {
    let expect = |shuffle: &str, source: fn(u32) -> u32| {
        assert_eq!(lanes(&format!("shfl.sync.{shuffle}, -1")), (0..32).map(source).collect::<Vec<_>>(), "{shuffle}");
    };
    expect("bfly.b32 %r9|%p0, %r0, 5, 31", |lane| lane ^ 5);
    expect("idx.b32 %r9, %r0, 2, 0x181F", |lane| lane / 8 * 8 + 2);
    expect("down.b32 %r9, %r0, 3, 0x181F", |lane| if lane % 8 < 5 { lane + 3 } else { lane });
    expect("up.b32 %r9, %r0, 3, 0", |lane| lane.checked_sub(3).unwrap_or(lane));
}

#[test]
fn lanes_that_part_meet_again_even_when_the_join_comes_first_in_the_code() {
    let sums = lanes(
        "mov.u32 %r3, 0; mov.u32 %r4, %r0; setp.ne.u32 %p0, %r0, 0; @%p0 bra count;
        join: shfl.sync.bfly.b32 %r9, %r3, 31, 31, -1; bra done;
        count: add.s32 %r3, %r3, %r4; sub.s32 %r4, %r4, 1; setp.ne.u32 %p0, %r4, 0; @%p0 bra count; bra join;
        done: mov.u32 %r3, 0",
    );
    assert_eq!(sums, (0..32).rev().map(|lane| lane * (lane + 1) / 2).collect::<Vec<_>>());
}

/// A line of CuTe's table: for each lane in turn, the indices of its elements.
pub fn cute(name: &str) -> Vec<usize> {
    let table = include_str!("../../tests/cute_layouts.txt");
    let line = table.lines().find_map(|line| line.strip_prefix(&format!("{name} "))).unwrap();
    line.split(' ').map(|index| index.parse().unwrap()).collect()
}

#[test]
fn mma_takes_its_fragments_where_cute_puts_them() {
    let float: fn(i32) -> u32 = |value| (value as f32).to_bits();
    let half: fn(i32) -> u32 = |value| f16::from_f32(value as f32).to_bits().into();
    for (kind, per, shape, input, output) in [
        ("tf32", 1, "m16n8k8.row.col.f32.tf32.tf32.f32", float, float),
        ("f16", 2, "m16n8k16.row.col.f32.f16.f16.f32", half, float),
        ("s8", 4, "m16n8k32.row.col.s32.s8.s8.s32", |value| (value as u8).into(), i32::cast_unsigned),
    ] {
        let [a, b, c] = [1, 2, 3].map(|seed: usize| move |index: usize| ((index + seed).pow(3) % 251) as i32 - 125);
        let fragments = |part: &str, per: usize, bits: &dyn Fn(usize) -> u32| -> Vec<u32> {
            let pack = |indices: &[usize]| (0..per).map(|place| bits(indices[place]) << (32 / per * place)).sum();
            cute(&format!("{kind}.{part}")).chunks(per).map(pack).collect()
        };
        let data = [
            fragments("c", 1, &|index| output(c(index))),
            fragments("a", per, &|index| input(a(index))),
            fragments("b", per, &|index| input(b(index))),
        ];
        let body = format!(
            "mul.wide.u32 %rd2, %r0, 16; add.s64 %rd2, %rd2, %rd0; mul.wide.u32 %rd3, %r0, 8; add.s64 %rd3, %rd3, %rd0;
            ld.global.v4.u32 C, [%rd2]; ld.global.v4.u32 A, [%rd2+512]; ld.global.v2.u32 B, [%rd3+1024];
            mma.sync.aligned.{shape} C, A, B, C; st.global.v4.u32 [%rd2], C;"
        );
        let body = body
            .replace('A', "{%r3, %r4, %r5, %r6}")
            .replace('B', "{%r7, %r8}")
            .replace('C', "{%r9, %r10, %r11, %r12}");
        let product = |index: usize| (0..8 * per).map(|k| a(index % 16 + 16 * k) * b(index / 16 + 8 * k)).sum::<i32>();
        let expected = fragments("c", 1, &|index| output(c(index) + product(index)));
        assert_eq!(run(&body, 32, &data.concat()).unwrap()[..128], expected, "{kind}");
    }
}

#[test]
fn mma_rounds_f16_sums_and_packs_them_as_cute_says() {
    let [a, b, c] = [1, 2, 3].map(|seed: usize| move |index: usize| ((index + seed).pow(3) % 61) as f32 - 30.0);
    let fragments = |part: &str, value: &dyn Fn(usize) -> f32| -> Vec<u32> {
        let bits = |index: usize| u32::from(f16::from_f32(value(index)).to_bits());
        cute(&format!("f16sums.{part}")).chunks(2).map(|pair| bits(pair[0]) | bits(pair[1]) << 16).collect()
    };
    let body =
        "mul.wide.u32 %rd2, %r0, 16; add.s64 %rd2, %rd2, %rd0; mul.wide.u32 %rd3, %r0, 8; add.s64 %rd3, %rd3, %rd0;
        ld.global.v2.u32 {%r9, %r10}, [%rd3]; ld.global.v4.u32 {%r3, %r4, %r5, %r6}, [%rd2+256];
        ld.global.v2.u32 {%r7, %r8}, [%rd3+768];
        mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%r9, %r10}, {%r3, %r4, %r5, %r6}, {%r7, %r8}, {%r9, %r10};
        st.global.v2.u32 [%rd3], {%r9, %r10};";
    let data = [fragments("c", &c), fragments("a", &a), fragments("b", &b)].concat();
    let sum = |index: usize| c(index) + (0..16).map(|k| a(index % 16 + 16 * k) * b(index / 16 + 8 * k)).sum::<f32>();
    assert!((0..128).any(|index| f16::from_f32(sum(index)).to_f32() != sum(index)));
    assert_eq!(run(body, 32, &data).unwrap()[..64], fragments("c", &sum));
}

#[test]
fn ldmatrix_deals_elements_as_cute_says() {
    let pairs =
        |indices: Vec<usize>| indices.chunks(2).map(|pair| (pair[0] | (pair[1] << 16)) as u32).collect::<Vec<_>>();
    for (count, transposed) in [1, 2, 4].into_iter().flat_map(|count| [(count, ""), (count, ".trans")]) {
        let name = format!("x{count}{transposed}");
        let results = ["%r10", "%r11", "%r12", "%r13"][..count].join(",");
        let body = format!(
            "mul.wide.u32 %rd2, %r0, 16; add.s64 %rd2, %rd2, %rd0; mad.lo.s32 %r3, %r0, 48, %r1;
            ld.global.v4.u32 {{%r4, %r5, %r6, %r7}}, [%rd2]; st.shared.v4.u32 [%r3], {{%r4, %r5, %r6, %r7}};
            bar.warp.sync -1; ldmatrix.sync.aligned.m8n8.{name}.shared.b16 {{{results}}}, [%r3];
            st.global.v4.u32 [%rd2], {{%r10, %r11, %r12, %r13}};"
        );
        let dealt = run(&body, 32, &pairs(cute(&format!("{name}.from")))).unwrap();
        let dealt: Vec<u32> = dealt.chunks(4).flat_map(|lane| &lane[..count]).copied().collect();
        assert_eq!(dealt, pairs(cute(&format!("{name}.to"))), "{name}");
    }
}
