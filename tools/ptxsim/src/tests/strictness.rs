use std::collections::HashSet;

use super::{Rig, assert_refused, run};

/// Moves `%rd1` on by 32 words for each block.
const OWN_ROW: &str = "mov.u32 %r9, %ctaid.x; mul.wide.u32 %rd8, %r9, 128; add.s64 %rd1, %rd1, %rd8;";

/// Runs `template` in two warps with `#` replaced by the sound text, then by the faulty one.
#[track_caller]
fn plant(template: &str, sound: &str, faulty: &str, reason: &str) {
    run(&template.replace('#', sound), 64, &[0; 64]).unwrap();
    assert_refused(run(&template.replace('#', faulty), 64, &[0; 64]), reason);
}

#[test]
fn unknown_instructions_and_modifiers_are_refused_at_load() {
    plant("# %r3, %r0, %r0;", "add.s32", "add.sat.s32", "`add.sat.s32` is not modelled");
    plant("ld.# %r3, [%rd1];", "global.u32", "local.u32", "not modelled");
    plant("atom.global.add.# %r3, [%rd1], %r0;", "u32", "f32", "not modelled");
    plant("mov.u32 %r3, #;", "%laneid", "%clock", "not modelled");
    plant(".# .b32 extra[4];", "shared", "local", "not modelled");
    plant("add.s32 #, %r0, 1;", "%r3", "%rd3", "not a register of type");
}

#[test]
fn global_accesses_are_checked() {
    plant("ld.global.u32 %r3, [%rd1+#];", "0", "4", "out of bounds");
    plant("st.global.u32 [%rd1+#], %r0;", "0", "-4", "not in a live allocation");
    plant("ld.global.v4.u32 {%r3, %r4, %r5, %r6}, [%rd0+#];", "16", "8", "misaligned");
    plant("setp.lt.u32 %p0, %r0, #; @%p0 ld.global.u32 %r3, [%rd1+128];", "32", "33", "out of bounds");
    plant("ld.param.u32 %r3, [buffer+#];", "4", "8", "out of bounds of the parameters");
}

#[test]
fn shared_accesses_are_checked() {
    plant("ld.shared.u32 %r3, [tile+#];", "2044", "2048", "out of bounds");
    plant("ld.shared.u64 %rd3, [tile+#];", "8", "4", "misaligned");
    plant("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r3}, [%r1+#];", "16", "8", "misaligned");
}

#[test]
fn a_missing_barrier_is_a_race() {
    let exchange =
        |distance| format!("st.shared.u32 [%r2], %r0; # xor.b32 %r3, %r2, {distance}; ld.shared.u32 %r4, [%r3];");
    plant(&exchange(128), "bar.sync 0;", "", "race");
    plant(&exchange(128), "bar.sync 0;", "bar.warp.sync -1;", "race");
    plant(&exchange(4), "bar.warp.sync -1;", "", "race");
    plant("xor.b32 %r3, %r2, 128; ld.shared.u32 %r4, [%r3]; # st.shared.u32 [%r2], %r0;", "bar.sync 0;", "", "race");
    plant("st.shared.u32 [#], %r0;", "%r2", "%r1", "race");
}

#[test]
fn barriers_and_collectives_need_every_thread() {
    plant("setp.ge.u32 %p0, %r0, #; @%p0 ret; bar.sync 0;", "64", "32", "same barrier");
    plant("setp.ge.u32 %p0, %r0, #; @%p0 ret; shfl.sync.bfly.b32 %r3, %r0, 1, 31, -1;", "32", "16", "exited");
    plant("setp.lt.u32 %p0, %r0, #; @%p0 shfl.sync.bfly.b32 %r3, %r0, 1, 31, -1;", "32", "16", "whole warp");
    plant("shfl.sync.bfly.b32 %r3, %r0, 1, 31, #;", "-1", "0xFFFF", "member mask");
}

#[test]
fn an_endless_loop_is_stopped() {
    plant("again: add.s32 %r0, %r0, #; setp.lt.u32 %p0, %r0, 99; @%p0 bra again;", "1", "0", "hang");
}

#[test]
fn fresh_memory_is_poison() {
    assert_eq!(Rig::new("", 4).unwrap().read().unwrap(), [u32::MAX; 4]);
    let mut rig = Rig::new(
        &format!("{OWN_ROW} ld.shared.u32 %r3, [%r2]; st.global.u32 [%rd1], %r3; st.shared.u32 [%r2], %r0;"),
        64,
    )
    .unwrap();
    rig.write(&[0; 64]);
    rig.launch(2, 32).unwrap();
    assert_eq!(rig.read().unwrap(), [u32::MAX; 64], "a block does not inherit the last one's shared memory");
}

#[test]
fn an_async_copy_lands_only_when_its_group_is_waited_for() {
    let copy = |size: u32, wait: &str, finish: &str| {
        let body = format!(
            "mad.lo.s32 %r3, %r0, 16, %r1; st.shared.u32 [%r3], 1;
            cp.async.cg.shared.global [%r3], [%rd0], 16, {size}; cp.async.commit_group; cp.async.commit_group; {wait}
            ld.shared.u32 %r4, [%r3]; st.global.u32 [%rd1], %r4; {finish}"
        );
        run(&body, 32, &[7; 32]).map(|words| words[0])
    };
    assert_eq!(copy(16, "cp.async.wait_group 1;", ""), Ok(7));
    assert_eq!(copy(0, "cp.async.wait_group 0;", ""), Ok(0));
    assert_eq!(copy(16, "cp.async.wait_group 2;", "cp.async.wait_group 0;"), Ok(u32::MAX));
    assert_refused(copy(16, "", ""), "in flight");
}

#[test]
fn blocks_and_warps_run_in_changing_orders() {
    for (writer, blocks, threads) in [("%ctaid.x", 4, 32), ("%tid.x", 1, 128)] {
        // Whoever draws the first ticket leaves its number.
        let body = format!(
            "mov.u32 %r3, {writer}; atom.global.add.u32 %r4, [%rd0], 1;
            setp.eq.u32 %p0, %r4, 0; @%p0 st.global.u32 [%rd0+4], %r3;"
        );
        let mut rig = Rig::new(&body, 2).unwrap();
        let first = |_| {
            rig.write(&[0; 2]);
            rig.launch(blocks, threads).and(rig.read()).unwrap()[1]
        };
        let firsts: HashSet<u32> = (0..16).map(first).collect();
        assert!(firsts.len() >= 3, "{firsts:?}");
    }
}

#[test]
fn two_blocks_may_share_a_word_but_not_a_byte() {
    let store = |body: &str| {
        let mut rig = Rig::new(body, 64).unwrap();
        rig.launch(2, 32).and(rig.read())
    };
    let own_byte = "mov.u32 %r3, %ctaid.x; mul.wide.u32 %rd2, %r3, 1; add.s64 %rd1, %rd1, %rd2;";
    store(&format!("{own_byte} st.global.u8 [%rd1], %r3;")).unwrap();
    store(&format!("{OWN_ROW} st.global.u32 [%rd1], %r0; st.global.u32 [%rd1], %r0;")).unwrap();
    assert_refused(store("st.global.u32 [%rd1], %r0;"), "race to write");
    assert_refused(store(&format!("{OWN_ROW} st.global.u32 [%rd1], %r0; st.global.u8 [%rd0+201], %r0;")), "race");
}

#[test]
fn blocks_may_store_to_one_place_only_by_relaxed_stores_of_one_value() {
    let store = |body: &str| {
        let mut rig = Rig::new(&format!("mov.u32 %r3, %ctaid.x; {body}"), 32).unwrap();
        rig.launch(2, 32).and(rig.read())
    };
    assert_eq!(store("st.relaxed.gpu.global.u32 [%rd1], %r0;").unwrap(), (0..32).collect::<Vec<_>>());
    assert_refused(store("st.relaxed.gpu.global.u16 [%rd1], %r3;"), "different values");
    let one_plain =
        "setp.eq.u32 %p0, %r3, 0; @%p0 st.global.u32 [%rd1], %r0; @!%p0 st.relaxed.gpu.global.u32 [%rd1], %r0;";
    assert_refused(store(one_plain), "race to write");
}
