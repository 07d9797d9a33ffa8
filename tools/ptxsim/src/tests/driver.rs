use super::{Rig, assert_refused, module};
use crate::driver::{Code, Context, LaunchConfig, Work};

const INCREMENT: &str = "ld.global.u32 %r3, [%rd1]; add.s32 %r3, %r3, 1; st.global.u32 [%rd1], %r3;";

#[test]
fn launch_limits_are_enforced() {
    let mut rig = Rig::new("", 1).unwrap();
    rig.launch(1, 128).unwrap();
    assert_refused(rig.launch(1, 160), "more than 128 threads");
    assert_refused(rig.launch(0, 32), "empty");
    assert_refused(rig.launch(1, 48), "partial warp");
    let Rig { mut context, stream, kernel, .. } = rig;
    let launch = |context: &mut Context, height, dynamic_shared, parameters: &[u8]| {
        let config =
            LaunchConfig { stream, grid: [1, height, 1], block: [32, 1, 1], dynamic_shared, is_dependent: false };
        context.launch(kernel, config, parameters).map_err(|refusal| refusal.message)
    };
    assert_refused(launch(&mut context, 65536, 0, &[0; 8]), "too large");
    assert_refused(launch(&mut context, 1, 0, &[0; 12]), "takes 8 bytes");
    assert_refused(launch(&mut context, 1, 47 << 10, &[0; 8]), "over the limit");
    // The default card is an H100, and the kernel has 2 KiB of its own.
    assert!(context.allow_shared(kernel, 226 << 10).is_err());
    context.allow_shared(kernel, 225 << 10).unwrap();
    context.allow_shared(kernel, 47 << 10).unwrap();
    launch(&mut context, 1, 47 << 10, &[0; 8]).unwrap();
}

#[test]
fn work_runs_only_when_it_is_waited_for() {
    let Rig { mut context, stream, buffer, .. } = Rig::new("", 1).unwrap();
    let pinned = context.pin(4).unwrap();
    let event = context.create_event();
    // SAFETY: the context owns four bytes there.
    let host = || unsafe { (pinned as *const u32).read_volatile() };
    for value in [1, 2] {
        context.enqueue(stream, Work::Fill { to: buffer, value, bytes: 4 }).unwrap();
        context.enqueue(stream, Work::Download { to: pinned, from: buffer, bytes: 4 }).unwrap();
        if value == 1 {
            context.enqueue(stream, Work::Record(event)).unwrap();
        }
    }
    assert_eq!(host(), u32::MAX);
    context.wait_for_event(event).unwrap();
    assert_eq!(host(), 0x0101_0101);
    context.synchronize(stream).unwrap();
    assert_eq!(host(), 0x0202_0202);
}

#[test]
fn a_graph_runs_at_each_launch_and_not_at_capture() {
    let mut rig = Rig::new(INCREMENT, 32).unwrap();
    rig.write(&[0; 32]);
    rig.context.begin_capture(rig.stream).unwrap();
    rig.launch(1, 32).unwrap();
    let graph = rig.context.end_capture(rig.stream).unwrap();
    assert!(rig.context.launch_graph(graph, rig.stream).is_err());
    let instance = rig.context.instantiate(graph).unwrap();
    for _ in 0..3 {
        rig.context.launch_graph(instance, rig.stream).unwrap();
    }
    assert_eq!(rig.read().unwrap(), [3; 32]);
}

#[test]
fn illegal_calls_invalidate_a_capture() {
    let illegal: [fn(&mut Rig) -> bool; 5] = [
        |rig| rig.context.allocate(4).is_err(),
        |rig| rig.context.free(rig.buffer).is_err(),
        |rig| rig.context.synchronize(rig.stream).is_err(),
        |rig| rig.context.load_module(&module("")).is_err(),
        |rig| rig.read().is_err(),
    ];
    for fails in illegal {
        let mut rig = Rig::new("", 1).unwrap();
        rig.context.begin_capture(rig.stream).unwrap();
        assert!(fails(&mut rig));
        assert_eq!(rig.context.end_capture(rig.stream).unwrap_err().code, Code::CaptureInvalidated);
        assert!(!fails(&mut rig));
    }
}

#[test]
fn freed_and_foreign_memory_is_refused_and_a_fault_is_final() {
    let mut rig = Rig::new(INCREMENT, 32).unwrap();
    let mut other = Rig::new(INCREMENT, 32).unwrap();
    other.buffer = rig.buffer;
    assert_refused(other.read(), "not in a live allocation");
    rig.context.free(rig.buffer).unwrap();
    rig.context.allocate(128).unwrap();
    rig.launch(1, 32).unwrap();
    assert_eq!(rig.context.synchronize(rig.stream).unwrap_err().code, Code::LaunchFailed);
    assert!(rig.context.healthy().is_err());
}

#[test]
fn memory_runs_out_and_new_ptx_needs_a_new_driver() {
    let mut context = Context::new(0);
    assert_eq!(context.allocate(crate::settings::SETTINGS.memory + 1).unwrap_err().code, Code::OutOfMemory);
    assert_eq!(context.load_module(&module("").replace("8.4", "8.5")).unwrap_err().code, Code::UnsupportedPtxVersion);
}

#[test]
fn sectors_and_bank_conflicts_are_counted() {
    let count = |body: &str| {
        let mut rig = Rig::new(body, 1024).unwrap();
        rig.context.log = Some(String::new());
        rig.launch(2, 32).and(rig.read()).unwrap();
        rig.context.log.take().unwrap()
    };
    let global = |stride| {
        count(&format!("mul.wide.u32 %rd2, %r0, {stride}; add.s64 %rd2, %rd2, %rd0; ld.global.u32 %r3, [%rd2];"))
    };
    assert!(global(4).contains(r#""bytes":256,"wide_bytes":0,"sectors":8,"distinct_sectors":4}"#));
    assert!(global(64).contains(r#""bytes":256,"wide_bytes":0,"sectors":64,"distinct_sectors":32}"#));
    let word = "u32 %r4";
    let wide = "v4.u32 {%r4, %r5, %r6, %r7}";
    for (load, stride, conflicts) in
        [(word, 0, 0), (word, 4, 0), (word, 8, 1), (word, 64, 15), (wide, 48, 0), (wide, 32, 4)]
    {
        let log = count(&format!("mad.lo.s32 %r3, %r0, {stride}, %r1; ld.shared.{load}, [%r3];"));
        assert!(log.contains(&format!(r#""bank_conflicts":{},"#, 2 * conflicts)), "{stride}: {log}");
    }
}

#[test]
fn a_pageable_source_must_last_until_the_wait() {
    let copy = |meanwhile: fn(&mut Vec<u8>)| {
        let mut rig = Rig::new("", 1 << 16).unwrap();
        let mut source = vec![7; 4 << 16];
        let upload = Work::Pageable { to: rig.buffer, from: source.as_ptr() as usize, data: source.clone() };
        rig.context.enqueue(rig.stream, upload).unwrap();
        meanwhile(&mut source);
        rig.read().map(|words| words[0])
    };
    assert_eq!(copy(|_| ()), Ok(0x0707_0707));
    assert_refused(copy(|source| source[200_000] = 8), "freed or changed");
    assert_refused(copy(|source| *source = Vec::new()), "freed or changed");
}

#[test]
fn large_allocations_take_whole_pages() {
    let mut context = Context::new(0);
    for (bytes, reserved) in [(1, 512), (1 << 20, 1 << 20), ((1 << 20) + 1, 2 << 20), (5 << 20, 6 << 20)] {
        context.log = Some(String::new());
        context.allocate(bytes).unwrap();
        assert!(context.log.take().unwrap().contains(&format!(r#""reserved":{reserved}}}"#)), "{bytes}");
    }
}

#[test]
fn a_graph_is_not_timed_on_its_first_launch() {
    let Rig { mut context, stream, .. } = Rig::new("", 1).unwrap();
    let event = context.create_event();
    context.begin_capture(stream).unwrap();
    context.record(event, stream, true).unwrap();
    let graph = context.end_capture(stream).unwrap();
    let instance = context.instantiate(graph).unwrap();
    let mut time = || {
        context.launch_graph(instance, stream).unwrap();
        context.synchronize(stream).unwrap();
        context.milliseconds_between(event, event).map_err(|refusal| refusal.message)
    };
    assert_refused(time(), "first launch");
    assert_eq!(time(), Ok(0.0));
}
