//! Every route's handler under any body. A request that is accepted is cancelled after its first few updates.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use serde_json::json;

use super::{Target, fixture};
use crate::engine::{Companions, Engine, Source};
use crate::error::Result;
use crate::fleet::Policy;
use crate::gguf::Gguf;
use crate::models::Model;
use crate::placement::{Offload, Options};
use crate::server::http::exchange::{Exchange, Reply};
use crate::server::http::json::Checked;
use crate::server::http::stream::Frames;
use crate::server::http::table::model_handler;
use crate::server::images::Images;
use crate::server::memory::RequestMemory;
use crate::server::{Engines, Features, ModelCard, Service, Settings};
use crate::text::chat::ChatFormat;
use crate::text::{ChatTemplate, PairFormat, Tokenizer};
use crate::{ErrorKind, placement};

pub const REQUESTS: Target = Target { name: "requests", run, seeds };

const MAX_UPDATES: usize = 8;
const PATHS: [&str; 11] = [
    "/completion",
    "/v1/completions",
    "/infill",
    "/tokenize",
    "/detokenize",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/generate",
    "/api/chat",
    "/api/generate",
];

static SERVICE: LazyLock<Arc<Service>> = LazyLock::new(|| {
    let path = fixture("qwen3.gguf");
    let gguf = &Gguf::open(&path).unwrap();
    let model = &Model::new(gguf).unwrap();
    let tokenizer = Arc::new(Tokenizer::from_gguf(gguf).unwrap());
    let devices = placement::choose(&"cpu".parse().unwrap(), Offload::default(), Some(1), &model.program).unwrap();
    let options = Options { context: Some(1024), step_rows: 64, ..Options::default() };
    let engine = Engine::start(Source { gguf, model }, &Companions::default(), tokenizer.clone(), &devices, &options);
    let (name, aliases, tags, weight_type, is_byte_level, trained_context, width, parameters, bytes) =
        Default::default();
    let loaded = SystemTime::UNIX_EPOCH;
    Arc::new(Service {
        engines: Engines::new(vec![engine.unwrap()], Policy::RoundRobin),
        chat: ChatFormat::new(ChatTemplate::from_gguf(gguf, &tokenizer).unwrap()),
        tokenizer,
        pairs: PairFormat::default(),
        preamble: Vec::new(),
        responses: Default::default(),
        last_scrape: Default::default(),
        card: ModelCard {
            name,
            aliases,
            tags,
            path,
            weight_type,
            is_byte_level,
            trained_context,
            width,
            parameters,
            bytes,
            loaded,
        },
        defaults: Settings::default().overridden(&json!({"max_tokens": 2})).unwrap(),
        features: Features { prefill_assistant: true, parse_replies: true, infill_window: 64, ..Features::default() },
    })
});

static MEMORY: LazyLock<RequestMemory> = LazyLock::new(RequestMemory::new);

fn seeds() -> Vec<Vec<u8>> {
    let schema = json!({"type": "object", "properties": {"a": {"type": "string", "maxLength": 3}}, "required": ["a"]});
    let call = json!({"id": "1", "function": {"name": "f", "arguments": "{}"}});
    let bodies = [
        json!({"prompt": ["a", 300], "n_probs": 2, "stop": ["x"], "logit_bias": [[5, -1.5]], "samplers": ["dry", "top_k"],
            "dry_multiplier": 0.5, "repeat_last_n": -1, "n_keep": 1, "id_slot": 0, "json_schema": schema}),
        json!({"prompt": [[300], "b"], "n": 2, "max_tokens": 3, "logprobs": 1, "seed": 4, "mirostat": 2}),
        json!({"input_prefix": "a", "input_suffix": "b", "input_extra": [{"filename": "c", "text": "d"}], "n_indent": 1}),
        json!({"content": "a é", "with_pieces": true}),
        json!({"tokens": [1, 300]}),
        json!({"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]},
            {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "b"}],
            "tools": [{"function": {"name": "f", "parameters": schema}}], "tool_choice": "required", "stream": true}),
        json!({"instructions": "a", "input": [{"role": "user", "content": "b"},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}],
            "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "f"}]}]}),
        json!({"system": [{"type": "text", "text": "a"}], "thinking": {"type": "enabled", "budget_tokens": 2},
            "messages": [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "b"}]},
            {"role": "assistant", "content": "<think>c"}], "chat_template_kwargs": {"enable_thinking": false}}),
        json!({"input_ids": [[300], [301]], "sampling_params": {"regex": "a+", "top_k": -1, "stop_token_ids": [2]}}),
        json!({"messages": [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_name": "f", "content": "b"}],
            "tools": [{"function": {"name": "f", "parameters": schema}}], "think": "low", "options": {"num_predict": 2}}),
        json!({"prompt": "a", "system": "b", "context": [300], "format": schema, "logprobs": true, "raw": false}),
    ];
    bodies.iter().zip(0..).map(|(body, index)| [&[index], body.to_string().as_bytes()].concat()).collect()
}

fn run(data: &[u8]) {
    let Some((&choice, body)) = data.split_first() else { return };
    let path = PATHS[usize::from(choice) % PATHS.len()];
    let handle = model_handler(&hyper::Method::POST, path).unwrap();
    let answer = || {
        let json = Checked::new(body.to_vec())?.parse()?;
        let images = Images::new(SERVICE.clone(), Arc::new(MEMORY.work.reserve()), &MEMORY);
        render(handle(&Exchange::new(SERVICE.clone(), path.into(), Default::default(), json, images))?)
    };
    if let Err(error) = answer() {
        assert_ne!(error.kind(), ErrorKind::System, "{error}");
    }
}

/// Writes a run both as a stream and whole.
fn render(reply: Reply) -> Result<()> {
    let (Reply::Run(mut run, mut render), mut out) = (reply, Frames::default()) else { return Ok(()) };
    render.begin(&run, &mut out);
    for _ in 0..MAX_UPDATES {
        let update = pollster::block_on(std::future::poll_fn(|context| run.poll(context)))?;
        render.update(&run, update, &mut out);
        if run.is_done() {
            render.whole(&run);
            break;
        }
    }
    Ok(())
}
