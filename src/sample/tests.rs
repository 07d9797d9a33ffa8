use serde_json::{Value, json};

use super::*;
use crate::{ErrorKind, gguf::Gguf, testing};

/// The first of a few ordinary tokens, to which the tests give probabilities.
const A: u32 = 400;
const FOUR: [f32; 4] = [0.4, 0.3, 0.2, 0.1];

fn tiny() -> Arc<Tokenizer> {
    static TINY: std::sync::LazyLock<Arc<Tokenizer>> = std::sync::LazyLock::new(|| {
        Arc::new(Tokenizer::from_gguf(&Gguf::open(&testing::fixture("llama.gguf")).unwrap()).unwrap())
    });
    TINY.clone()
}

fn parse(settings: Value) -> Result<Params> {
    Params::default().overridden(settings.as_object().unwrap())
}

/// A sampler in which only `settings` are switched on.
fn only(settings: Value, prompt: &[u32]) -> Sampler {
    let off = json!({"seed": 1, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "n_probs": 9, "post_sampling_probs": true});
    let params = parse(off).unwrap().overridden(settings.as_object().unwrap()).unwrap();
    Sampler::new(&params, &tiny(), None, &prompt.iter().map(|i| Token(A + i)).collect::<Vec<_>>()).unwrap()
}

fn logits(probabilities: &[f32]) -> Vec<f32> {
    let mut logits = vec![f32::NEG_INFINITY; tiny().vocab_size()];
    for (logit, p) in logits[A as usize..].iter_mut().zip(probabilities) {
        *logit = p.ln();
    }
    logits
}

fn noise(random: &mut fastrand::Rng, size: usize) -> Vec<f32> {
    (0..size).map(|_| 8.0 * random.f32()).collect()
}

#[track_caller]
fn check(settings: Value, prompt: &[u32], weights: [f32; 4]) {
    let top = only(settings.clone(), prompt).sample(&mut logits(&FOUR)).unwrap().probs.unwrap().top;
    for (weight, id) in weights.iter().zip(A..) {
        let got = top.iter().find(|(token, _)| token.0 == id).map_or(0.0, |&(_, p)| p);
        assert!((got - weight / weights.iter().sum::<f32>()).abs() < 1e-5, "{settings}: {top:?}");
    }
}

#[test]
fn filters_keep_what_their_definitions_say() {
    check(json!({}), &[], FOUR);
    check(json!({"top_k": 2}), &[], [4.0, 3.0, 0.0, 0.0]);
    check(json!({"top_p": 0.75}), &[], [4.0, 3.0, 2.0, 0.0]);
    check(json!({"top_p": 0}), &[], [1.0, 0.0, 0.0, 0.0]);
    check(json!({"min_p": 0.6}), &[], [4.0, 3.0, 0.0, 0.0]);
    check(json!({"min_p": 1, "min_keep": 3}), &[], [4.0, 3.0, 2.0, 0.0]);
    // The entropy is 1.28 nats, and the surprises 0.92, 1.20, 1.61 and 2.30.
    check(json!({"typical_p": 0.45}), &[], [0.0, 3.0, 2.0, 0.0]);
    // The logits' standard deviation is 0.52, and they lie 0.29, 0.69 and 1.39 below the best.
    check(json!({"top_n_sigma": 1.5}), &[], [4.0, 3.0, 2.0, 0.0]);
    check(json!({"xtc_probability": 1, "xtc_threshold": 0.15}), &[], [0.0, 0.0, 2.0, 1.0]);
    check(json!({"xtc_probability": 1, "xtc_threshold": 0.35}), &[], FOUR);
    check(json!({"mirostat": 2, "mirostat_tau": 1, "top_k": 1}), &[], [4.0, 3.0, 0.0, 0.0]);
}

#[test]
fn temperature_and_order_shape_the_rest() {
    check(json!({"temperature": 0.5}), &[], [16.0, 9.0, 4.0, 1.0]);
    check(json!({"temperature": 0}), &[], [1.0, 0.0, 0.0, 0.0]);
    check(json!({"temperature": 1e-40}), &[], [1.0, 0.0, 0.0, 0.0]);
    check(json!({"dynatemp_range": 0.5}), &[], FOUR.map(|p| p.powf(1.0 / (0.5 + 1.279854 / 4f32.ln()))));
    check(json!({"temperature": 0.5, "top_p": 0.8}), &[], [16.0, 9.0, 4.0, 0.0]);
    check(json!({"temperature": 0.5, "top_p": 0.8, "samplers": "tp"}), &[], [16.0, 9.0, 0.0, 0.0]);
    check(json!({"logit_bias": [[A, false], [A + 3, 2f32.ln()], [1e9, 1]]}), &[], [0.0, 3.0, 2.0, 2.0]);
}

#[test]
fn penalties_count_the_prompt_within_their_window() {
    let half = 2f32.ln();
    check(json!({"frequency_penalty": half}), &[0, 1, 0], [1.0, 1.5, 2.0, 1.0]);
    check(json!({"presence_penalty": half, "samplers": "ke", "top_k": 3}), &[0, 1, 0], [2.0, 1.5, 2.0, 0.0]);
    check(json!({"repeat_penalty": 2, "repeat_last_n": 2}), &[2, 1, 0], [0.16, 0.09, 0.2, 0.1]);
    check(json!({"repeat_penalty": 2, "repeat_last_n": 1, "dry_multiplier": 1}), &[2, 1, 0], [0.16, 0.3, 0.2, 0.1]);
}

#[test]
fn dry_penalises_the_token_that_extends_a_repeat() {
    let dry =
        |breakers: &[String]| json!({"dry_multiplier": 2f32.ln(), "dry_base": 2, "dry_sequence_breakers": breakers});
    let piece = |ids: &[u32]| tiny().decode(&ids.iter().map(|i| Token(A + i)).collect::<Vec<_>>(), true);
    check(dry(&[]), &[0, 1, 2, 0, 1], [4.0, 3.0, 1.0, 1.0]);
    check(dry(&[]), &[3, 0, 1, 2, 3, 0, 1], [4.0, 3.0, 0.5, 1.0]);
    check(dry(&[]), &[0, 1, 2, 3, 1], FOUR);
    check(dry(&[piece(&[3])]), &[3, 0, 1, 2, 3, 0, 1], [4.0, 3.0, 1.0, 1.0]);
    check(dry(&[piece(&[3, 0])]), &[3, 0, 1, 2, 3, 0, 1], FOUR);
}

#[test]
fn top_k_and_top_p_equal_a_full_sort() {
    let mut random = fastrand::Rng::with_seed(2);
    for k in [1, 2, 40, 700, 5000, 9000] {
        let mut values: Vec<f32> = noise(&mut random, 5003).iter().map(|x| (x * 50.0).round() / 50.0).collect();
        let mut order: Vec<usize> = (0..values.len()).collect();
        order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
        let weights: Vec<f64> = order.iter().map(|&i| f64::from(values[i]).exp()).collect();
        let mut list = Vec::new();
        let ids = |list: &[Candidate]| list.iter().map(|c| c.token.0 as usize).collect::<Vec<_>>();
        Candidates::new(&mut values, &mut list, 0).top_k(k);
        assert_eq!(ids(&list), order[..k.min(5003)]);
        if k < 1000 {
            let mass = (weights[..k].iter().sum::<f64>() - weights[k - 1] / 2.0) / weights.iter().sum::<f64>();
            Candidates::new(&mut values, &mut list, 0).top_p(mass as f32);
            assert_eq!(ids(&list), order[..k]);
        }
    }
}

#[test]
fn draws_follow_the_distribution_and_depend_only_on_seed_and_position() {
    let run = |sampler: &mut Sampler, n| -> Vec<Token> {
        (0..n).map(|_| sampler.sample(&mut logits(&FOUR)).unwrap().token).collect()
    };
    let tokens = run(&mut only(json!({}), &[]), 10_000);
    for (p, id) in FOUR.iter().zip(A..) {
        assert!((tokens.iter().filter(|token| token.0 == id).count() as f32 / 1e4 - p).abs() < 0.02);
    }
    let mut other = only(json!({}), &[1, 2, 3]);
    other.sample(&mut logits(&[0.0, 1.0])).unwrap();
    other.sample(&mut logits(&[1.0])).unwrap();
    assert_eq!(run(&mut other, 50), tokens[2..52]);
    assert_ne!(run(&mut only(json!({"seed": 2}), &[]), 50), tokens[..50]);
    assert_ne!(run(&mut only(json!({"seed": -1}), &[]), 50), run(&mut only(json!({"seed": -1}), &[]), 50));
}

#[test]
fn feedback_samplers_reach_their_targets() {
    let zipf: Vec<f32> = (1..=768).map(|rank| (rank as f32).powf(-1.1).ln()).collect();
    for version in [1, 2] {
        let mut sampler = only(json!({"mirostat": version, "mirostat_tau": 3}), &[]);
        let surprises = (0..1000).map(|_| -sampler.sample(&mut zipf.clone()).unwrap().probs.unwrap().chosen.log2());
        let bits = surprises.sum::<f32>() / 1000.0;
        assert!((bits - 3.0).abs() < 0.1, "{bits}");
    }
    // Plain sampling would give a mean of 0.3.
    let mut sampler = only(json!({"samplers": ["adaptive-p"], "adaptive_target": 0.2}), &[]);
    let chosen = (0..1000).map(|_| FOUR[(sampler.sample(&mut logits(&FOUR)).unwrap().token.0 - A) as usize]);
    assert!((chosen.sum::<f32>() / 1000.0 - 0.2).abs() < 0.02);
}

#[test]
fn infill_ends_when_the_model_is_unsure() {
    let pick = |p: &[f32]| only(json!({"samplers": "i"}), &[]).sample(&mut logits(p)).unwrap().token;
    assert_eq!(pick(&[0.1, 0.8, 0.1]), Token(A + 1));
    assert!(tiny().is_end_of_generation(pick(&[0.05; 20])));
}

#[test]
fn log_probabilities_are_those_before_sampling() {
    let settings = json!({"n_probs": 2, "post_sampling_probs": false, "temperature": 0, "logit_bias": {"403": 9}});
    let mut shifted: Vec<f32> = logits(&FOUR).iter().map(|logit| logit + 3.0).collect();
    let Sampled { token, probs } = only(settings, &[]).sample(&mut shifted).unwrap();
    let Probs { chosen, top } = probs.unwrap();
    assert_eq!((token, top[0].0, top[1].0, top.len()), (Token(A + 3), Token(A), Token(A + 1), 2));
    assert!((chosen.exp() - 0.1).abs() + (top[1].1.exp() - 0.3).abs() < 1e-5);
}

#[test]
fn ignore_eos_bans_every_ending_and_dead_ends_are_errors() {
    let mut values = logits(&[1e-9]);
    for token in tiny().end_of_generation().iter() {
        values[token.0 as usize] = 9.0;
    }
    assert_eq!(only(json!({"ignore_eos": true}), &[]).sample(&mut values).unwrap().token, Token(A));
    let banned = only(json!({"logit_bias": [[A, false]]}), &[]).sample(&mut logits(&[1.0]));
    assert_eq!(banned.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(only(json!({}), &[]).sample(&mut [f32::NAN; 768]).unwrap_err().kind(), ErrorKind::System);
}

#[test]
fn extreme_settings_still_sample() {
    let defaults = serde_json::to_value(Params::default()).unwrap();
    let numeric: Vec<&String> =
        defaults.as_object().unwrap().iter().filter(|(_, v)| v.is_number()).map(|(k, _)| k).collect();
    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..3000 {
        let mut settings = json!({"samplers": (0..8).filter_map(|_| random.choice(*b"edskypmxtai")).map(char::from).collect::<String>()});
        for _ in 0..5 {
            let value = random.choice([-1e300, -1.0, 0.0, 1e-44, 0.5, 1.0, 2.0, 1e9, 1e300]);
            settings[random.choice(&numeric).unwrap()] = json!(value);
        }
        let Ok(params) = parse(settings.clone()) else { continue };
        let mut sampler = Sampler::new(&params, &tiny(), None, &[Token(A); 200]).unwrap();
        for _ in 0..3 {
            sampler.sample(&mut noise(&mut random, 768)).unwrap_or_else(|error| panic!("{settings}: {error}"));
        }
    }
}

#[test]
fn settings_parse_as_clients_write_them() {
    let request = json!({"top_k": 5.0, "top_p": null, "seed": -1, "prompt": "x", "samplers": ["Top-K", "tfs_z", "temp"],
        "logit_bias": {"7": -100, "Hi": false}});
    let params = parse(request).unwrap();
    assert_eq!((params.top_k, params.top_p, params.seed), (5, 0.95, u32::MAX));
    assert_eq!(params.samplers, [Stage::TopK, Stage::Temperature]);
    assert_eq!(parse(serde_json::to_value(&params).unwrap()).unwrap(), params);
    for bad in
        [json!({"top_k": 1.5}), json!({"temperature": "hot"}), json!({"n_probs": -1}), json!({"logit_bias": [1]})]
    {
        let field = bad.as_object().unwrap().keys().next().unwrap().clone();
        assert!(parse(bad).unwrap_err().to_string().starts_with(&field));
    }
}

fn constrained(constraint: &Constraint) -> Result<Sampler> {
    Sampler::new(&Params { seed: 1, ..Params::default() }, &tiny(), Some(&Progress::whole(constraint, &tiny())?), &[])
}

/// Whether a model that wants to write `text` and stop is let to.
fn allows(constraint: &Constraint, text: &str) -> bool {
    let mut sampler = constrained(constraint).unwrap();
    tiny().encode(text, false, true).into_iter().chain(tiny().eos()).all(|token| {
        let mut values = vec![0.0; 768];
        values[token.0 as usize] = 99.0;
        sampler.sample(&mut values).unwrap().token == token
    })
}

#[test]
fn gbnf_grammars_keep_their_language() {
    let cases: [(&str, &[&str], &[&str]); 11] = [
        (r#"root ::= [a-z]+ "s""#, &["cats", "ss"], &["s", "cat", "cats!"]),
        (r#"root ::= [a-z]+ "s" | "(" root ")""#, &["((cats))", "ss"], &["(cats", "(cat)"]),
        (r#"root ::= "a" "bc" | "ab" "d" | "x" root"#, &["abc", "xabd"], &["ab"]),
        (
            "# list\r\nroot ::= (\r\n item # one\r\n){2,3}\r\n  | \"\"\r\nitem ::= \"ab\"? [-0-9]",
            &["", "ab1-", "123"],
            &["1", "1234"],
        ),
        (r#"root ::= "\"\\/\n\x41\u00e9" [^a\]] . "x"{0} "y"{2,}"#, &["\"\\/\nAé€\nyy"], &["\"\\/\nAé]xyy"]),
        (
            r#"root ::= root "+" Num_1 | Num_1
            Num_1 ::= [0-9]{2}"#,
            &["12+34"],
            &["12+", "1"],
        ),
        (r#"root ::= ("(" root ")")*"#, &["", "(())()"], &["(()"]),
        (r#"root ::= "a"*"#, &["", "aaa"], &["b"]),
        ("root ::= <|im_start|> !<|im_start|>{1,9} <|im_start|>", &["<|im_start|>Hi<|im_start|>"], &["Hi"]),
        ("root ::= .*", &["<tool_call> é"], &["<|im_start|>"]),
        ("%llguidance {}\nstart: /[0-9]+/", &["42"], &["x"]),
    ];
    for (source, good, bad) in cases {
        for text in good.iter().chain(bad) {
            assert_eq!(allows(&Constraint::Gbnf(source.into()), text), good.contains(text), "{source} on {text:?}");
        }
    }
}

#[test]
fn a_random_model_writes_valid_output_and_ends() {
    let mut random = fastrand::Rng::with_seed(6);
    let mut write = |constraint: &Constraint| {
        let mut sampler = constrained(constraint).unwrap();
        let tokens = (0..2000).map(|_| sampler.sample(&mut noise(&mut random, 768)).unwrap().token);
        let tokens: Vec<Token> = tokens.take_while(|&token| !tiny().is_end_of_generation(token)).collect();
        assert!(tokens.len() < 2000);
        tiny().decode(&tokens, true)
    };
    let schema = json!({"type": "object", "required": ["name", "tags"], "additionalProperties": false, "properties": {
        "name": {"type": "string", "maxLength": 8},
        "tags": {"type": "array", "items": {"enum": [1, "é"]}, "minItems": 1, "maxItems": 3, "uniqueItems": true}}});
    for _ in 0..10 {
        let value: Value = serde_json::from_str(&write(&Constraint::JsonSchema(schema.clone()))).unwrap();
        assert!(
            value["name"].as_str().unwrap().chars().count() <= 8 && (value["tags"][0] == 1 || value["tags"][0] == "é")
        );
        let number = write(&Constraint::Regex(r"[1-9][0-9]{2}/x".into()));
        assert!((100..1000).contains(&number.strip_suffix("/x").unwrap().parse().unwrap()));
        assert!(["yes", "no"].contains(&&*write(&Constraint::Gbnf("%llguidance {}\nstart: \"yes\" | \"no\"".into()))));
    }
}

#[test]
fn bad_constraints_are_refused_in_one_line() {
    let gbnf = |source: &str| Constraint::Gbnf(source.into());
    for (constraint, cause) in [
        (gbnf("a ::= \"x\""), "root is not defined"),
        (gbnf("root ::= \"x\"\nb ::= \"y"), "line 2"),
        (gbnf("root ::= [z-a]"), "backwards"),
        (gbnf("root ::= <nothing>"), "not one token"),
        (gbnf("root ::= <[999999]>"), "grammar: "),
        (gbnf("root ::= root"), "no token matches"),
        (gbnf(&format!("root ::= .{}", "?".repeat(20_000))), "16384 rules"),
        (gbnf(&format!("root ::= {}", "(".repeat(9999))), "nest"),
        (gbnf(&"#".repeat(2 << 20)), "limit"),
        (Constraint::Regex("(".into()), "regex: "),
        (Constraint::JsonSchema(json!({"type": "thing"})), "json_schema: "),
        (Constraint::JsonSchema(json!([])), "json_schema: "),
    ] {
        let message = constrained(&constraint).err().unwrap_or_else(|| panic!("{cause} passes")).to_string();
        assert!(message.contains(cause) && !message.contains('\n'), "{message}");
    }
}

#[test]
fn a_long_chain_of_rules_does_not_overflow_the_stack() {
    let chain: String = (0..16_000).map(|i| format!("r{i} ::= \"a\" | \"b\" r{}\n", i + 1)).collect();
    assert!(allows(&Constraint::Gbnf(format!("root ::= r0\n{chain}r16000 ::= \"c\"")), "bba"));
}

/// `cargo test --release --lib sampling_speed -- --ignored --nocapture`
#[test]
#[ignore = "a benchmark"]
fn sampling_speed() {
    let size = 262_144;
    let texts: Vec<String> = (0..size).map(|id| id.to_string()).collect();
    let tokens: Vec<_> = texts.iter().map(|text| (text.as_str(), crate::text::TokenKind::Normal)).collect();
    let tokenizer = Arc::new(Tokenizer::synthetic("llama", &tokens, &[], &[]).unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let model: Vec<f32> = (0..size).map(|_| -1.5 * random.f32().max(1e-9).ln()).collect();
    for settings in [json!({}), json!({"temperature": 0}), json!({"top_k": 0}), json!({"n_probs": 10})] {
        let mut sampler = Sampler::new(&parse(settings.clone()).unwrap(), &tokenizer, None, &[]).unwrap();
        let time = |_| {
            let mut values = model.clone();
            let start = std::time::Instant::now();
            sampler.sample(&mut values).unwrap();
            start.elapsed()
        };
        let mut times: Vec<_> = (0..201).map(time).collect();
        times.sort();
        println!("{settings}: median {:?}", times[100]);
    }
}

#[test]
fn the_logits_that_a_sampler_needs_decide_its_tokens() {
    let cases = [
        (json!({}), true),
        (json!({"top_k": 0, "temperature": 0, "top_n_sigma": 1}), true),
        (json!({"top_k": 3, "presence_penalty": 9, "ignore_eos": true, "logit_bias": [[A, -5]]}), true),
        (json!({"top_k": 5, "n_probs": 5, "post_sampling_probs": true, "xtc_probability": 1}), true),
        (json!({"top_k": 0}), false),
        (json!({"samplers": "pkt"}), false),
        (json!({"top_k": 0, "temperature": 0, "typical_p": 0.3}), false),
        (json!({"n_probs": 1}), false),
        (json!({"logit_bias": [[A, 5]]}), false),
        (json!({"repeat_penalty": 0.5}), false),
        (json!({"mirostat": 2}), false),
    ];
    for (settings, few) in cases {
        let params = Params { seed: 1, ..parse(settings.clone()).unwrap() };
        let [mut whole, mut short] = [(); 2].map(|()| Sampler::new(&params, &tiny(), None, &[]).unwrap());
        assert_eq!(short.logits_needed(0).is_some(), few, "{settings}");
        // The same logits every time, so that penalties fall on the largest.
        let all = noise(&mut fastrand::Rng::with_seed(5), tiny().vocab_size());
        let mut sorted = all.clone();
        sorted.sort_by(|a, b| b.total_cmp(a));
        for _ in 0..10 {
            let Some(needed) = short.logits_needed(3) else { break };
            for _ in 0..=3 {
                let mut cut: Vec<_> =
                    all.iter().map(|&x| if x >= sorted[needed - 1] { x } else { f32::NEG_INFINITY }).collect();
                assert_eq!(short.sample(&mut cut).unwrap(), whole.sample(&mut all.clone()).unwrap(), "{settings}");
            }
        }
    }
}

#[test]
fn a_grammar_leaves_the_odds_of_an_allowed_end_as_they_are() {
    let tokenizer = tiny();
    let any = Progress::whole(&Constraint::Regex("(?s:.*)".into()), &tiny()).unwrap();
    let end = tokenizer.eos().unwrap();
    let ends = |seed: &u32| {
        let params = Params { seed: *seed, temperature: 1.0, ..Params::default() };
        let mut logits = logits(&[0.5]);
        logits[end.0 as usize] = 0.5_f32.ln();
        Sampler::new(&params, &tokenizer, Some(&any), &[]).unwrap().sample(&mut logits).unwrap().token == end
    };
    // Four standard deviations of 200 fair draws.
    assert!((0..200).filter(ends).count().abs_diff(100) <= 28);
}

#[test]
fn a_grammar_that_has_used_its_time_is_an_error() {
    let mut progress = Progress::whole(&Constraint::Gbnf("root ::= root root | . | \"\"".into()), &tiny()).unwrap();
    progress.time_left = std::time::Duration::ZERO;
    assert!(progress.mask(&mut logits(&FOUR)).unwrap_err().to_string().contains("too long to follow"));
}

#[test]
fn samplers_of_one_compiled_grammar_go_their_own_ways() {
    let tokenizer = tiny();
    let grammar = Progress::whole(&Constraint::Regex("ax|by".into()), &tiny()).unwrap();
    let byte = |letter: u8| (0..).map(Token).find(|&token| tokenizer.piece(token, true) == [letter]).unwrap();
    let mut samplers = [b'a', b'b'].map(|first| {
        let mut sampler = Sampler::new(&Params::default(), &tokenizer, Some(&grammar), &[]).unwrap();
        let mut logits = [0.0; 768];
        logits[byte(first).0 as usize] = 99.0;
        sampler.sample(&mut logits).unwrap();
        sampler
    });
    let next = samplers.each_mut().map(|sampler| sampler.sample(&mut [0.0; 768]).unwrap().token);
    assert_eq!(tokenizer.decode(&next, true), "xy");
}

#[test]
fn a_pattern_that_cannot_be_compiled_costs_only_itself() {
    let schema = Constraint::JsonSchema(json!({"type": "object", "required": ["mail", "code", "age"], "properties": {
        "mail": {"type": "string", "pattern": "^(?!\\.)[a-z.]+@[a-z]+$"},
        "code": {"type": "string", "pattern": "^(.)\\1$", "maxLength": 2},
        "age": {"type": "integer", "minimum": 0, "exclusiveMinimum": true},
        "more": {"$ref": "other.json"}}}));
    let allows = |mail, code, age| allows(&schema, &json!({"mail": mail, "code": code, "age": age}).to_string());
    assert!(allows("a.b@c", "xy", 1));
    assert!(!allows("nobody", "xy", 1) && !allows("a@b", "xyz", 1) && !allows("a@b", "xy", 0));
}

#[test]
fn a_grammar_keeps_the_shortlist_until_it_refuses_a_token_and_the_tokens_are_the_same() {
    let grammar = Progress::whole(&Constraint::Regex("(?s:.){12}[0-9]{4}".into()), &tiny()).unwrap();
    let params = Params { seed: 1, top_k: 3, ..Params::default() };
    let [mut whole, mut short] = [(); 2].map(|()| Sampler::new(&params, &tiny(), Some(&grammar), &[]).unwrap());
    let mut random = fastrand::Rng::with_seed(2);
    let mut asked = String::new();
    loop {
        let all = noise(&mut random, 768);
        let mut sorted = all.clone();
        sorted.sort_by(|a, b| b.total_cmp(a));
        let sampled = std::iter::repeat_with(|| {
            let least = short.logits_needed(0).map(|count| sorted[count - 1]);
            asked.push(if least.is_some() { 's' } else { 'A' });
            let mut cut: Vec<_> = all.iter().map(|&x| if Some(x) >= least { x } else { f32::NEG_INFINITY }).collect();
            let Draw::Unchecked(proposal) = short.draw(&mut cut).unwrap() else { panic!("the grammar is not asked") };
            short.check(proposal).unwrap()
        });
        let sampled = sampled.take(2).flatten().next().unwrap();
        assert_eq!(sampled, whole.sample(&mut all.clone()).unwrap());
        if tiny().is_end_of_generation(sampled.token) {
            break;
        }
    }
    assert!(
        asked.starts_with("Ass") && asked.trim_matches('A').chars().all(|c| c == 's') && asked.ends_with("AA"),
        "{asked}"
    );
}

#[test]
fn a_grammar_is_compiled_once_for_its_key() {
    let mut count = 0;
    for key in [1, 2, 1, 1, 2] {
        let compile = || {
            count += 1;
            Compiled::new(&Constraint::Regex("a".into()), &tiny())
        };
        Compiled::remembered(key, &tiny(), compile).unwrap();
    }
    assert_eq!(count, 2);
}

/// The reply of a model that wants to write `pieces`, with `!` forced to end its reasoning.
fn budgeted(tokens: usize, pieces: &[&[u8]]) -> String {
    use crate::text::chat::{Parser, ReasoningFormat, ToolChoice};

    let tokenizer = tiny();
    let token = |piece: &[u8]| (0..768).map(Token).find(|&token| tokenizer.piece(token, true) == piece).unwrap();
    let format = crate::fuzz::tool_calls::FAMILIES[0].format(&tokenizer);
    let shape = crate::fuzz::tool_calls::shape(&format, Vec::new(), ToolChoice::Auto);
    let watch = Watch::new(Parser::new(&shape, ReasoningFormat::Apart), &[]);
    let budget = Budget::new(tokens, vec![token(b"!"), token(b"</think>")]);
    let mut sampler = only(json!({}), &[]).watched(Some(watch), Some(budget));
    let mut written = Vec::new();
    for wanted in pieces.iter().map(|piece| token(piece)) {
        let mut logits = vec![f32::NEG_INFINITY; 768];
        logits[wanted.0 as usize] = 0.0;
        written.extend(
            std::iter::repeat_with(|| sampler.sample(&mut logits.clone()).unwrap().token)
                .take_while(|&token| token != wanted),
        );
        written.push(wanted);
    }
    tokenizer.decode(&written, true)
}

#[test]
fn reasoning_is_ended_after_its_tokens_in_all_its_blocks_and_never_inside_a_character() {
    let [open, close] = [b"<think>".as_slice(), b"</think>"];
    assert_eq!(budgeted(2, &[open, b"a", b"b", b"c", b"d"]), "<think>ab!</think>cd");
    assert_eq!(budgeted(1, &[open, b"\xE2", b"\x82", b"\xAC", b"a"]), "<think>€!</think>a");
    assert_eq!(
        budgeted(3, &[open, b"a", close, b"b", open, b"c", b"d", open, b"e"]),
        "<think>a</think>b<think>c!</think>d<think>!</think>e"
    );
    assert_eq!(budgeted(0, &[b"a", b" ", open, b"b"]), "a <think>b");
}

#[test]
fn a_device_draws_what_the_host_does() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut drawn = std::collections::BTreeSet::new();
    for seed in 0..200 {
        let settings = json!({
            "seed": seed,
            "top_k": random.i32(1..=128),
            "top_p": random.choice([1.0, 0.95, 0.3]),
            "min_p": random.choice([0.0, 0.05, 0.9]),
            "temperature": random.choice([0.0, 0.1, 0.8, 3.0]),
            "ignore_eos": random.bool(),
            "logit_bias": [[random.u32(..700), false]],
        });
        let mut sampler = Sampler::new(&parse(settings.clone()).unwrap(), &tiny(), None, &[]).unwrap();
        let samplings: Vec<_> = (0..5).map(|later| sampler.on_device(later).unwrap()).collect();
        for sampling in samplings {
            let mut logits = noise(&mut random, tiny().vocab_size() + 40);
            logits[tiny().eos().unwrap().0 as usize] += 1.0;
            let token = sampling.token(&logits);
            assert_eq!(sampler.sample(&mut logits).unwrap().token, token, "{settings}");
            drawn.insert(token);
        }
    }
    assert!(drawn.len() > 300);
}

#[test]
fn a_device_is_not_asked_for_a_chain_that_it_lacks() {
    let on_device =
        |settings: &Value| Sampler::new(&parse(settings.clone()).unwrap(), &tiny(), None, &[]).unwrap().on_device(0);
    for settings in [json!({}), json!({"top_k": 0, "temperature": 0}), json!({"top_k": 500, "temperature": 0})] {
        assert!(on_device(&settings).is_some(), "{settings}");
    }
    let others = [
        json!({"top_k": 0}),
        json!({"top_k": 129}),
        json!({"repeat_penalty": 1.1}),
        json!({"typical_p": 0.5}),
        json!({"xtc_probability": 0.5}),
        json!({"dynatemp_range": 0.5}),
        json!({"mirostat": 2}),
        json!({"min_keep": 3}),
        json!({"n_probs": 2}),
        json!({"logit_bias": [[400, -1.0]]}),
        json!({"samplers": ["top_k", "temperature", "top_p"]}),
    ];
    for settings in others {
        assert!(on_device(&settings).is_none(), "{settings}");
    }
}
