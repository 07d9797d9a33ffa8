use half::f16;

use super::instructions::cute;
use super::{Rig, assert_refused, module};
use crate::driver::LaunchConfig;
use crate::ptx::Target;

fn rig(target: &str, body: &str, words: usize) -> Result<Rig, String> {
    let text = module(body).replace("sm_80", target).replace("tile[2048]", "tile[16384]").replace("%r<40>", "%r<200>");
    Rig::of_module(&text, words)
}

#[test]
fn instructions_need_their_targets_and_targets_their_cards() {
    assert_refused(rig("sm_80", "griddepcontrol.wait;", 1).map(drop), "needs the target sm_90");
    assert_refused(rig("sm_90", "wgmma.fence.sync.aligned;", 1).map(drop), "needs the target sm_90a");
    assert_refused(rig("sm_90a", "wgmma.fence.sync.aligned;", 1).unwrap().launch(1, 64), "partial warpgroup");
    let cards = |target: Target| [[8, 9], [9, 0], [12, 0]].map(|capability| target.runs_on(capability));
    assert_eq!([cards(Target::Sm90), cards(Target::Sm90a)], [[false, true, true], [false, true, false]]);
}

#[test]
fn a_dependent_launch_leaves_what_earlier_ones_write_alone_until_its_wait() {
    let twice = |body: &str| {
        let body = body.replace("WAIT", "griddepcontrol.wait;").replace("STORE", "st.global.u32 [%rd1], %r0;");
        let mut rig = rig("sm_90", &body, 32).unwrap();
        rig.launch(1, 32).unwrap();
        rig.launch_as(LaunchConfig { is_dependent: true, ..rig.config(1, 32) }).and(rig.read())
    };
    twice("prefetch.global.L2 [%rd1]; WAIT ld.global.u32 %r3, [%rd1]; STORE").unwrap();
    twice("ld.global.nc.u32 %r3, [%rd1]; WAIT").unwrap();
    assert_refused(twice("ld.global.u32 %r3, [%rd1]; WAIT STORE"), "read before the dependency wait");
    assert_refused(twice("WAIT ld.global.nc.u32 %r3, [%rd1]; STORE"), "as if it were constant");
    assert_refused(twice("STORE WAIT"), "store comes before");
    assert_refused(twice("atom.global.add.u32 %r3, [%rd1], 1; WAIT"), "store comes before");
    assert_refused(twice("griddepcontrol.launch_dependents;"), "exits without");

    let mut rig = rig("sm_90", "griddepcontrol.wait;", 32).unwrap();
    assert_refused(
        rig.launch_as(LaunchConfig { is_dependent: true, ..rig.config(1, 32) }).and(rig.read()),
        "follows no kernel",
    );
}

/// Words of the buffer: B as it lies in shared memory, then each thread's A, then each thread's sums.
const A_AT: usize = 4096;
const SUMS_AT: usize = A_AT + 128 * 4;

/// A product of 64 by 128, with the third 16 of B's 64 values of k. `change` plants a fault in its text.
fn multiply(data: &[u32], change: (&str, &str)) -> Result<Vec<u32>, String> {
    let sums: Vec<String> = (100..164).map(|register| format!("%r{register}")).collect();
    let each_sum = |line: &dyn Fn(&str, usize) -> String| -> String {
        sums.iter().zip(SUMS_AT..).map(|(sum, at)| line(sum, 4 * at)).collect()
    };
    let loads = each_sum(&|sum, at| format!("ld.global.u32 {sum}, [%rd3+{at}];"));
    let stores = each_sum(&|sum, at| format!("st.global.u32 [%rd3+{at}], {sum};"));
    let copy = |at: usize| format!("ld.global.u32 %r3, [%rd1+{at}]; st.shared.u32 [%r2+{at}], %r3;");
    let copies: String = (0..4 * A_AT).step_by(512).map(copy).collect();
    let descriptor = cute("wgmma.descriptor")[0] + 2 * 32 / 16;
    let body = format!(
        "mul.wide.u32 %rd2, %r0, 16; add.s64 %rd2, %rd2, %rd0; mul.wide.u32 %rd3, %r0, 256; add.s64 %rd3, %rd3, %rd0;
        {copies} fence.proxy.async.shared::cta; bar.sync 0;
        {loads} ld.global.v4.u32 {{%r4, %r5, %r6, %r7}}, [%rd2+{}]; mov.u64 %rd4, {descriptor};
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {{{}}}, {{%r4, %r5, %r6, %r7}}, %rd4, 1, 1, 1, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0; {stores}",
        4 * A_AT,
        sums.join(","),
    );
    assert!(body.contains(change.0));
    let mut rig = rig("sm_90a", &body.replace(change.0, change.1), data.len())?;
    rig.write(data);
    rig.launch(1, 128).and(rig.read())
}

/// For each thread in turn, the indices of its elements.
fn layout(name: &str) -> Vec<usize> {
    let values = cute(&format!("{name}.values"));
    cute(&format!("{name}.threads"))
        .into_iter()
        .flat_map(|first| values.iter().map(move |value| first + value))
        .collect()
}

#[test]
fn wgmma_takes_its_operands_where_cute_puts_them() {
    let [a, b, c] = [1, 2, 3].map(|seed: usize| move |index: usize| ((index + seed).pow(3) % 251) as f32 - 125.0);
    let pairs = |values: Vec<f32>| -> Vec<u32> {
        let bits = |value: f32| u32::from(f16::from_f32(value).to_bits());
        values.chunks(2).map(|pair| bits(pair[0]) | bits(pair[1]) << 16).collect()
    };
    // The table has the place of every eighth k.
    let mut shared = vec![0.0; 128 * 64];
    for (piece, place) in cute("wgmma.b").into_iter().enumerate() {
        for k in 0..8 {
            shared[place + k] = b(piece / 8 + 128 * (piece % 8 * 8 + k));
        }
    }
    let sums = |value: &dyn Fn(usize) -> f32| -> Vec<u32> {
        layout("wgmma.c").into_iter().map(|index| value(index).to_bits()).collect()
    };
    let data = [pairs(shared), pairs(layout("wgmma.a").into_iter().map(a).collect()), sums(&c)].concat();
    let product = |index: usize| (0..16).map(|k| a(index % 64 + 64 * k) * b(index / 64 + 128 * (32 + k))).sum::<f32>();
    assert!(multiply(&data, ("", "")).unwrap()[SUMS_AT..] == sums(&|index| c(index) + product(index)));
}

#[test]
fn wgmma_needs_its_fences_and_its_wait() {
    const WAIT: &str = "wgmma.wait_group.sync.aligned 0;";
    const FENCE: &str = "wgmma.fence.sync.aligned;";
    let data = vec![0; SUMS_AT + 128 * 64];
    let overwrite = "bar.sync 0; st.shared.u32 [%r2], 1; fence.proxy.async.shared::cta; bar.sync 0;";
    for (sound, faulty, reason) in [
        (FENCE, "".into(), "no wgmma.fence"),
        (FENCE, format!("{FENCE} mov.u32 %r4, 0;"), "no wgmma.fence"),
        ("fence.proxy.async.shared::cta;", "".into(), "no proxy fence"),
        (
            "fence.proxy.async.shared::cta; bar.sync 0;",
            "bar.sync 0; fence.proxy.async.shared::cta;".into(),
            "no proxy fence",
        ),
        ("bar.sync 0;", "".into(), "shared memory"),
        ("wgmma.commit_group.sync.aligned;", "".into(), "sums of a wgmma are touched"),
        (WAIT, "wgmma.wait_group.sync.aligned 1;".into(), "sums of a wgmma are touched"),
        (WAIT, "ret;".into(), "wgmma in flight"),
        (WAIT, format!("mov.u32 %r4, 0; {WAIT}"), "A of a wgmma is overwritten"),
        (WAIT, format!("{overwrite} {WAIT}"), "B of a wgmma is overwritten"),
        (FENCE, format!("setp.lt.u32 %p0, %r0, 32; @%p0 ret; {FENCE}"), "warpgroup"),
        (FENCE, format!("add.s64 %rd4, %rd4, 8; {FENCE}"), "misaligned for its swizzle"),
        (FENCE, format!("and.b64 %rd4, %rd4, 0xFFFFFFFFFFFF; {FENCE}"), "not modelled"),
    ] {
        assert_refused(multiply(&data, (sound, &faulty)).map(drop), reason);
    }
}
