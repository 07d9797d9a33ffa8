//! The engine on real models. Sequences run one at a time where bits are compared, so that batch shapes are equal.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicIsize, Ordering};

use super::slots::Restored;
use super::*;
use crate::backend::select::DeviceId;
use crate::check::model::Recorded;
use crate::gguf::Gguf;
use crate::models::{Extras, Model};
use crate::placement::{self, DeviceChoice, Devices, Offload, Options};
use crate::program::CacheType;
use crate::quant::DType;
use crate::sample::{Constraint, Params, Progress, Sampled, Sampler};
use crate::storage::SlotFolder;
use crate::testing::card::Card;
use crate::testing::fixture;

const KINDS: [&str; 4] = ["llama", "gemma3", "mamba2", "qwen35"];

fn options() -> Options {
    Options { context: Some(1024), slot_files: true, ..Options::default() }
}

fn start_on(device: DeviceId, path: &Path, options: &Options) -> Engine {
    let choice = DeviceChoice::Named(vec![device]);
    start_with(path, options, |model| placement::choose(&choice, Offload::default(), Some(1), &model.program).unwrap())
}

fn start_with(path: &Path, options: &Options, devices: impl FnOnce(&Model) -> Devices) -> Engine {
    let gguf = Gguf::open(path).unwrap();
    let model = Model::new(&gguf).unwrap();
    let tokenizer = Arc::new(Tokenizer::from_gguf(&gguf).unwrap());
    let devices = devices(&model);
    Engine::start(Source { gguf: &gguf, model: &model }, &Companions::default(), tokenizer, &devices, options).unwrap()
}

fn start(name: &str, options: &Options) -> Engine {
    start_on(DeviceId::Cpu, &fixture(&format!("{name}.gguf")), options)
}

fn text(seed: u64, length: usize) -> Vec<Token> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| Token(rng.u32(300..700))).collect()
}

#[derive(Debug, PartialEq)]
struct Reply {
    sampled: Vec<Sampled>,
    computed: usize,
    finish: Finish,
}

impl Reply {
    fn tokens(&self) -> Vec<Token> {
        self.sampled.iter().map(|sampled| sampled.token).collect()
    }
}

impl Engine {
    fn request(&self, prompt: &[Token], length: usize) -> Request {
        let params = Params { temperature: 0.0, n_probs: 5, ignore_eos: true, ..Params::default() };
        let sampler = Sampler::new(&params, &self.tokenizer, None, prompt).unwrap();
        Request { max_tokens: Some(length), ..Request::new(prompt.to_vec(), sampler) }
    }

    fn begin(&self, request: Request) -> impl FnOnce() -> Reply + use<> {
        let (sink, events) = mpsc::channel();
        let submission = self.submit(request, move |event| drop(sink.send(event))).unwrap();
        move || {
            let _submission = submission;
            let mut all = Vec::new();
            loop {
                match events.recv().unwrap() {
                    Event::Token { sampled, .. } => all.push(sampled),
                    Event::Done { finish, timings, .. } => {
                        return Reply { sampled: all, computed: timings.computed, finish };
                    }
                    Event::Progress { .. } => {}
                    Event::Failed(error) => panic!("{error}"),
                }
            }
        }
    }

    fn ask(&self, prompt: &[Token]) -> Reply {
        self.begin(Request { slot: Some(0), ..self.request(prompt, 6) })()
    }

    /// Two turns, the second of which starts at position 151.
    fn converse(&self) -> Vec<Token> {
        let prompt = [text(1, 150), vec![self.tokenizer.eos().unwrap()], text(2, 100)].concat();
        [self.ask(&prompt).tokens(), prompt].into_iter().rev().flatten().collect()
    }

    /// A further turn, a resend, and an edit of the second turn.
    fn follow_up(&self, history: &[Token]) -> [Reply; 3] {
        [[history, &text(3, 9)].concat(), history[..251].to_vec(), [&history[..151], &text(4, 7)].concat()]
            .map(|prompt| self.ask(&prompt))
    }
}

fn assert_only_new_tokens_are_computed(replies: &[Reply; 3]) {
    assert_eq!(replies.each_ref().map(|reply| reply.computed), [10, 1, 7]);
}

#[test]
fn greedy_tokens_match_transformers_among_other_requests_on_a_small_pool() {
    for name in KINDS {
        let record: serde_json::Value =
            serde_json::from_slice(&fs::read(fixture(&format!("{name}.json"))).unwrap()).unwrap();
        let Recorded { tokens, tolerance, .. } = serde_json::from_value(record.clone()).unwrap();
        let margins = record["greedy_margin"].as_array().unwrap();
        let sure = margins.iter().take_while(|margin| margin.as_f64().unwrap() > 2.0 * f64::from(tolerance)).count();
        let expected: Vec<Token> = serde_json::from_value(record["greedy"].clone()).unwrap();

        let engine = start(name, &Options { context: Some(256), step_rows: 48, ..options() });
        let prompts = [text(1, 60), text(2, 30), tokens.clone(), tokens];
        let replies =
            prompts.map(|prompt| engine.begin(engine.request(&prompt, 250 - prompt.len()))).map(|wait| wait());
        for reply in &replies[2..] {
            assert_eq!(reply.tokens()[..sure], expected[..sure], "{name}");
        }
        assert!(name == "mamba2" || engine.status().counters.preemptions > 0, "{name} had room for all");
    }
}

#[test]
fn restored_slot_continues_and_branches_with_the_same_bits() {
    let q8_0 = CacheType { k: DType::Q8_0, v: DType::Q8_0 };
    for (name, cache_type) in KINDS.map(|name| (name, CacheType::F16)).into_iter().chain([("gemma3", q8_0)]) {
        let folder = tempfile::tempdir().unwrap();
        let options = Options { cache_type, ram_bytes: Some(0), ..options() };
        let live = start(name, &options);
        let other = start(name, &options);
        let file = folder.path().join("état 1.bin");
        let history = live.converse();
        let saved = live.save(0, &file).unwrap();
        let restored = other.restore(2, &file).unwrap();
        assert_eq!((saved.tokens, saved.bytes), (256, file.metadata().unwrap().len()));
        assert_eq!(restored, Restored { tokens: 256, bytes: saved.bytes, recomputed: false, damaged_checkpoints: 0 });
        let replies = other.follow_up(&history);
        assert_only_new_tokens_are_computed(&replies);
        assert_eq!(replies, live.follow_up(&history), "{name}");
    }
}

#[test]
fn state_from_ram_or_disk_gives_the_same_bits() {
    for name in KINDS {
        let live = start(name, &options());
        let history = live.converse();
        let expected = live.follow_up(&history);

        let folder = tempfile::tempdir().unwrap();
        let small = Options { context: Some(288), slots: 1, disk: Some(folder.path().into()), ..options() };
        start(name, &small).converse();
        let restarted = start(name, &small);
        assert_eq!(restarted.follow_up(&history), expected, "{name} from disk");

        let crowded = start(name, &Options { disk: None, ..small });
        crowded.converse();
        for seed in 10..16 {
            crowded.ask(&text(seed, 70));
        }
        assert!(crowded.status().usage.ram_bytes > 0);
        assert_eq!(crowded.follow_up(&history), expected, "{name} from RAM");
    }
}

#[test]
fn slot_file_moves_between_backends() {
    let folder = tempfile::tempdir().unwrap();
    let cpu = start("qwen35", &options());
    let file = folder.path().join("slot");
    let reference = start_on(DeviceId::Reference, &fixture("qwen35.gguf"), &options());
    let history = cpu.converse();
    cpu.save(0, &file).unwrap();
    reference.restore(1, &file).unwrap();
    let replies = reference.follow_up(&history);
    assert_only_new_tokens_are_computed(&replies);
    for (found, expected) in replies.iter().zip(cpu.follow_up(&history)) {
        let best = |reply: &Reply| reply.sampled[0].probs.as_ref().unwrap().chosen;
        assert!((best(found) - best(&expected)).abs() < 0.05);
    }
}

#[test]
fn damaged_disk_entries_are_misses() {
    let folder = tempfile::tempdir().unwrap();
    let options = Options { disk: Some(folder.path().into()), ..options() };
    let expected = start("qwen35", &options).ask(&text(1, 100));
    for damage_index in [false, true] {
        let inner = fs::read_dir(folder.path()).unwrap().next().unwrap().unwrap().path();
        for path in fs::read_dir(&inner).unwrap().map(|entry| entry.unwrap().path()) {
            #[cfg(unix)]
            assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o077, 0);
            let mut bytes = fs::read(&path).unwrap();
            if path.ends_with("index") == damage_index && bytes.len() > 50 {
                bytes[50] ^= 1;
                fs::write(path, bytes).unwrap();
            }
        }
        let reply = start("qwen35", &options).ask(&text(1, 100));
        assert_eq!((reply.computed, reply.tokens()), (100, expected.tokens()));
    }
}

#[test]
fn bad_slot_file_is_refused_and_the_slot_keeps_what_it_held() {
    let folder = tempfile::tempdir().unwrap();
    let engine = start("qwen35", &options());
    let file = folder.path().join("slot");
    let history = engine.converse();
    engine.save(0, &file).unwrap();
    let whole = fs::read(&file).unwrap();
    let refusal = |engine: &Engine| {
        let error = engine.restore(0, &file).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        error.to_string()
    };

    assert!(refusal(&start("qwen3next", &options())).contains("another model"));
    assert!(refusal(&start("qwen35", &Options { context: Some(200), ..options() })).contains("raise -c"));
    let cache_type = CacheType { k: DType::Q8_0, v: DType::F16 };
    assert!(refusal(&start("qwen35", &Options { cache_type, ..options() })).contains("f16-f16"));
    let mut tuned = fs::read(fixture("qwen35.gguf")).unwrap();
    tuned[1_000_000] ^= 1;
    fs::write(folder.path().join("tuned.gguf"), tuned).unwrap();
    assert!(refusal(&start_on(DeviceId::Cpu, &folder.path().join("tuned.gguf"), &options())).contains("another model"));

    for at in (0..16).chain((1030..1110).step_by(3)).chain([100_000]) {
        fs::write(&file, &whole[..at]).unwrap();
        assert!(refusal(&engine).contains("cut short"), "cut at {at}");
        fs::write(&file, [&whole[..at], &[whole[at] ^ 0x40], &whole[at + 1..]].concat()).unwrap();
        assert!(refusal(&engine).contains("damaged"), "flipped at {at}");
    }
    fs::remove_file(&file).unwrap();
    assert!(refusal(&engine).contains("\"slot\""));
    assert_only_new_tokens_are_computed(&engine.follow_up(&history));
}

#[test]
fn damaged_checkpoint_alone_is_dropped() {
    let folder = tempfile::tempdir().unwrap();
    let engine = start("mamba2", &options());
    let file = folder.path().join("slot");
    let history = engine.converse();
    engine.save(0, &file).unwrap();
    let mut bytes = fs::read(&file).unwrap();
    *bytes.iter_mut().nth_back(100).unwrap() ^= 1;
    fs::write(&file, bytes).unwrap();
    assert_eq!(engine.erase(0).unwrap(), 256);
    assert_eq!(engine.restore(0, &file).unwrap().damaged_checkpoints, 1);
    assert_eq!(engine.follow_up(&history).map(|reply| reply.computed), [10, 1, 158]);
}

#[test]
fn empty_slot_round_trips() {
    let folder = tempfile::tempdir().unwrap();
    let engine = start("gemma3", &options());
    let file = folder.path().join("slot");
    engine.converse();
    assert_eq!(engine.save(1, &file).unwrap().tokens, 0);
    assert_eq!(engine.restore(0, &file).unwrap().tokens, 0);
    assert_eq!(engine.status().slots[0].tokens, 0);
}

#[test]
fn llama_servers_files_are_recomputed() {
    let folder = tempfile::tempdir().unwrap();
    let engine = start("qwen35", &options());
    let file = folder.path().join("slot");
    let restore = |words: &[u32]| {
        let words = [&[0x6767_7371, 4, words.len() as u32], words, &[7; 30]].concat();
        fs::write(&file, words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>()).unwrap();
        engine.restore(1, &file)
    };
    for words in [&[400, 401, 402][..], &[u32::MAX, 1, 3, 400, 401, 402, 0]] {
        assert!(matches!(restore(words), Ok(Restored { tokens: 3, recomputed: true, .. })));
        assert_eq!(engine.status().slots[1].tokens, 3);
    }
    assert_eq!(engine.ask(&[400, 401, 402, 403].map(Token)).computed, 1);
    assert!(restore(&[u32::MAX, 1, 1, u32::MAX, 1, 0]).unwrap_err().to_string().contains("images"));
    assert!(restore(&[9999]).unwrap_err().to_string().contains("vocabulary"));
}

/// `llama` with `mamba2` as its draft model. The count is of the steps that one of them takes before one step fails.
fn start_failing(in_draft: bool) -> (Engine, Arc<AtomicIsize>) {
    let steps_left = Arc::new(AtomicIsize::new(-1));
    let countdown = steps_left.clone();
    let card = Card::boxed("cpu", 0, move |attention_layers| {
        let fails = (attention_layers == 0) == in_draft && countdown.fetch_sub(1, Ordering::Relaxed) == 0;
        if fails { Err(Error::system("out of memory")) } else { Ok(()) }
    });
    let devices = Devices::new(vec![card], || unreachable!(), Offload::default()).unwrap();
    let files = ["llama.gguf", "mamba2.gguf"].map(|name| Gguf::open(&fixture(name)).unwrap());
    let models = files.each_ref().map(|file| Model::new(file).unwrap());
    let [target, draft] = [0, 1].map(|index| Source { gguf: &files[index], model: &models[index] });
    let companions = Companions { draft: Some(DraftSource::Model(draft)), ..Companions::default() };
    let tokenizer = Arc::new(Tokenizer::from_gguf(target.gguf).unwrap());
    (Engine::start(target, &companions, tokenizer, &devices, &options()).unwrap(), steps_left)
}

#[test]
fn failed_step_loses_only_its_own_request() {
    let (engine, steps_left) = start_failing(false);
    let before = engine.ask(&text(1, 40));
    steps_left.store(1, Ordering::Relaxed);
    let (sink, events) = mpsc::channel();
    let _open = engine.submit(engine.request(&text(2, 40), 6), move |event| drop(sink.send(event))).unwrap();
    assert!(events.iter().any(|event| matches!(event, Event::Failed(error) if error.to_string() == "out of memory")));
    let after = engine.ask(&text(1, 40));
    assert_eq!((after.computed, after.tokens()), (1, before.tokens()));
}

#[test]
fn failed_step_of_an_encoder_loses_only_its_own_inputs() {
    let steps_left = AtomicIsize::new(0);
    let card = Card::boxed("cpu", 0, move |_| match steps_left.fetch_sub(1, Ordering::Relaxed) {
        0 => Err(Error::system("out of memory")),
        _ => Ok(()),
    });
    let devices = |_: &Model| Devices::new(vec![card], || unreachable!(), Offload::default()).unwrap();
    let engine = start_with(&fixture("encoders/bert.gguf"), &Options::default(), devices);
    let embed = || {
        let (sink, result) = mpsc::channel();
        let input = EmbeddingInput { tokens: vec![Token(5); 4], second_start: None };
        let _open = engine.embed("input", vec![input], Default::default(), move |vectors| drop(sink.send(vectors)));
        result.recv().unwrap()
    };
    assert_eq!(embed().unwrap_err().to_string(), "out of memory");
    assert_eq!(embed().unwrap().len(), 1);
}

#[test]
fn others_go_on_while_an_image_is_encoded_and_when_that_fails() {
    let (entered, has_entered) = mpsc::channel();
    let (verdicts, verdict) = mpsc::channel::<Result<()>>();
    let verdict = Mutex::new(verdict);
    // The projector's programs have no cache.
    let card = Card::boxed("cpu", 0, move |attention_layers| match attention_layers {
        0 => entered.send(()).map_or(Ok(()), |()| verdict.lock().unwrap().recv().unwrap_or(Ok(()))),
        _ => Ok(()),
    });
    let devices = Devices::new(vec![card], || unreachable!(), Offload::default()).unwrap();
    let [gguf, projector] = ["gemma3.gguf", "gemma3-mmproj.gguf"].map(|name| Gguf::open(&fixture(name)).unwrap());
    let model = Model::with(&gguf, &Extras { images: true, ..Extras::default() }).unwrap();
    let companions = Companions { projector: Some(&projector), ..Companions::default() };
    let tokenizer = Arc::new(Tokenizer::from_gguf(&gguf).unwrap());
    let options = Options { slots: 2, ..options() };
    let engine =
        Engine::start(Source { gguf: &gguf, model: &model }, &companions, tokenizer, &devices, &options).unwrap();
    let image = engine.read_image(&fs::read(fixture("image-a.png")).unwrap()).unwrap();
    let request = || Request { images: vec![image.clone()], slot: Some(1), ..engine.request(image.tokens(), 2) };

    let (sink, events) = mpsc::channel();
    let _open = engine.submit(request(), move |event| drop(sink.send(event))).unwrap();
    has_entered.recv().unwrap();
    assert_eq!(engine.ask(&text(1, 40)).tokens().len(), 6);
    verdicts.send(Err(Error::system("out of memory"))).unwrap();
    assert!(
        events.iter().any(|event| matches!(event, Event::Failed(error) if error.to_string().contains("out of memory")))
    );
    drop(verdicts);
    assert_eq!(engine.begin(request())().tokens().len(), 2);
}

#[test]
fn failed_step_of_the_draft_model_loses_nothing() {
    let plain = start("llama", &options());
    let (engine, steps_left) = start_failing(true);
    // Catching up and speculating each take some of the first steps.
    for steps in 0..5 {
        steps_left.store(steps, Ordering::Relaxed);
        let prompt = text(steps as u64, 40);
        assert_eq!(engine.ask(&prompt).tokens(), plain.ask(&prompt).tokens());
        assert_eq!(steps_left.load(Ordering::Relaxed), -1, "the draft model rests after its failure");
    }
    let drafts = engine.status().counters.drafts;
    engine.ask(&text(9, 40));
    assert!(engine.status().counters.drafts > drafts);
}

#[test]
fn request_that_the_engine_never_saw_is_told_why() {
    let gate = Arc::new(std::sync::Barrier::new(2));
    let in_step = gate.clone();
    let card = Card::boxed("cpu", 0, move |_| {
        for _ in 0..2 {
            in_step.wait();
        }
        panic!("a fault in a backend")
    });
    let devices = Devices::new(vec![card], || unreachable!(), Offload::default()).unwrap();
    let engine = start_with(&fixture("llama.gguf"), &options(), |_| devices);
    let (sink, events) = mpsc::channel();
    let _running = engine.submit(engine.request(&text(1, 5), 1), drop).unwrap();
    gate.wait();
    let _queued = engine.submit(engine.request(&text(2, 5), 1), move |event| drop(sink.send(event))).unwrap();
    gate.wait();
    assert!(matches!(events.recv().unwrap(), Event::Failed(error) if error.to_string().contains("has crashed")));
}

#[test]
fn file_names_stay_inside_the_folder() {
    let folder = tempfile::tempdir().unwrap();
    let slots = SlotFolder::open(folder.path()).unwrap();
    for name in ["", "../a", "a/b", "a\\b", "a\n", "\u{FEFF}a", " a", "a ", "a.", "..", "c:a", &"é".repeat(128)] {
        assert!(slots.file(name).is_err(), "{name:?}");
    }
    assert_eq!(slots.file("état 1.bin").unwrap(), folder.path().join("état 1.bin"));
}

#[test]
fn full_context_stops_or_shifts() {
    let engine = start("qwen35", &Options { context: Some(64), ..options() });
    let stopped = engine.begin(engine.request(&text(1, 50), 100))();
    assert_eq!((stopped.sampled.len(), &stopped.finish), (14, &Finish::ContextFull));
    let shift = Some(Shift { keep: 10, discard: 20 });
    let shifted = engine.begin(Request { shift, ..engine.request(&text(1, 50), 16) })();
    let rest = [&text(1, 10), &text(1, 50)[30..], &stopped.tokens()].concat();
    assert_eq!(shifted.tokens()[14..], engine.ask(&rest).tokens()[..2]);
    let refusal = engine.submit(engine.request(&text(1, 64), 1), drop).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::ContextExceeded { prompt_tokens: 64, context: 64 });
}

#[test]
fn a_slow_grammar_holds_up_only_its_own_request() {
    for name in ["llama", "qwen35"] {
        // The pool is so small that the waiting sequence loses its pages meanwhile.
        let engine = start(name, &Options { context: Some(256), ..options() });
        let grammar = Progress::whole(&Constraint::Regex("[a-z]{5}[0-9]{5}".into()), &engine.tokenizer).unwrap();
        let constrained = || {
            let params = Params { temperature: 0.0, ..Params::default() };
            Request::new(text(1, 100), Sampler::new(&params, &engine.tokenizer, Some(&grammar), &[]).unwrap())
        };
        let unhindered = engine.begin(constrained())();

        let brake = grammar.brake.lock().unwrap();
        let slow = engine.begin(constrained());
        let left = engine.submit(constrained(), drop).unwrap();
        assert_eq!(engine.begin(engine.request(&text(2, 30), 20))().sampled.len(), 20);
        drop(left);
        assert_eq!(engine.begin(engine.request(&text(3, 200), 50))().sampled.len(), 50);
        drop(brake);
        let slow = slow();
        assert_eq!((slow.tokens(), slow.finish), (unhindered.tokens(), Finish::End), "{name}");
    }
}

/// Seeded replies to several prompts at once, one of which ends at a stop token, and what the engine has counted.
fn sampled_replies(engine: &Engine) -> (Vec<Reply>, status::Counters) {
    let request = |seed: u32, length: usize| {
        let params = Params { seed, ignore_eos: true, ..Params::default() };
        let prompt = text(seed.into(), 20 + seed as usize);
        let sampler = Sampler::new(&params, &engine.tokenizer, None, &prompt).unwrap();
        Request { max_tokens: Some(length), ..Request::new(prompt, sampler) }
    };
    let mut replies = Vec::from(
        [(1, 70), (2, 9), (3, 40)].map(|(seed, length)| engine.begin(request(seed, length))).map(|wait| wait()),
    );
    let stop_tokens = vec![replies[0].tokens()[30]];
    replies.push(engine.begin(Request { stop_tokens, ..request(1, 70) })());
    // All that the stopped reply has computed is cached, and no more.
    let follow_up = [text(1, 21), replies[3].tokens(), text(4, 5)].concat();
    replies.push(engine.ask(&follow_up));
    (replies, engine.status().counters)
}

#[test]
fn running_ahead_changes_no_reply() {
    for name in KINDS {
        let (expected, plain) = sampled_replies(&start(name, &options()));
        let card = Card::boxed("card:0", 1 << 30, |_| Ok(()));
        let devices = |_: &Model| Devices::new(vec![card], || DeviceId::Cpu.open(Some(1)), Offload::default()).unwrap();
        let (found, counters) = sampled_replies(&start_with(&fixture(&format!("{name}.gguf")), &options(), devices));
        assert_eq!(found, expected, "{name}");
        assert_eq!(plain.early_steps, 0);
        assert!(counters.early_steps > 60 && counters.wasted_steps <= 1, "{name}: {counters:?}");
    }
}
