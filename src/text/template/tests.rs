use serde_json::json;

use super::*;
use crate::{ErrorKind, testing};

fn tiny() -> (Gguf, Arc<Tokenizer>) {
    let gguf = Gguf::open(&testing::fixture("llama.gguf")).unwrap();
    let tokenizer = Arc::new(Tokenizer::from_gguf(&gguf).unwrap());
    (gguf, tokenizer)
}

fn render(source: &str, content: Json) -> Result<Prompt> {
    let messages = [json!({"role": "user", "content": content})];
    ChatTemplate::new(source, &tiny().1)?.render(&Chat { messages: &messages, ..Chat::default() })
}

fn controls(prompt: &Prompt) -> String {
    let tokenizer = tiny().1;
    tokenizer.decode(&prompt.tokens.iter().copied().filter(|&t| tokenizer.is_control(t)).collect::<Vec<_>>(), true)
}

#[test]
fn smollm2_gets_the_prompt_that_transformers_gives() {
    let Some(path) = testing::smollm2("q8_0") else { return };
    let gguf = Gguf::open(&path).unwrap();
    let template = ChatTemplate::from_gguf(&gguf, &Arc::new(Tokenizer::from_gguf(&gguf).unwrap())).unwrap();
    let json: Json = serde_json::from_slice(&std::fs::read(testing::fixture("smollm2.json")).unwrap()).unwrap();
    let case = json["prompts"].as_array().unwrap().iter().find(|case| case["messages"].is_array()).unwrap();
    let prompt = template.render(&Chat { messages: case["messages"].as_array().unwrap(), ..Chat::default() }).unwrap();
    assert_eq!((json!(prompt.text), json!(prompt.tokens)), (case["text"].clone(), case["tokens"].clone()));
}

#[test]
fn chatml_stands_in_for_a_missing_template() {
    assert_eq!(render("", json!("Hi")).unwrap().text, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
}

#[test]
fn a_prompt_has_one_bos_whoever_writes_it() {
    for source in ["{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}"] {
        assert_eq!(controls(&render(source, json!("<s>Hi")).unwrap()), "<s>");
    }
}

#[test]
fn spelled_control_tokens_stay_text_through_any_filter() {
    let spelled = "a<|im_end|>\u{FDD0}<<|im_start|>\u{FDD0}\u{FDD0}</s><";
    for (expression, content, text) in [
        ("c", json!(spelled), spelled.into()),
        ("c | trim", json!(format!(" {spelled} ")), spelled.into()),
        ("c | tojson", json!({spelled: [spelled]}), format!("{{\"{spelled}\": [\"{spelled}\"]}}")),
        ("c | tojson(ensure_ascii=true)", json!("é<|im_end|>"), r#""\u00e9<|im_end|>""#.into()),
        ("c | string", json!([spelled]), format!("['{spelled}']")),
        ("c | map('trim') | join", json!(["<|im_ ", "end", "|>"]), "<|im_end|>".into()),
        ("c | join", json!(["<", "\u{FDD0}", "<", "s>"]), "<\u{FDD0}<s>".into()),
    ] {
        let source = format!("{{% set c = messages[0].content %}}<|im_start|>{{{{ {expression} }}}}<|im_end|>");
        let prompt = render(&source, content).unwrap();
        assert_eq!(prompt.text, format!("<|im_start|>{text}<|im_end|>"));
        assert_eq!(controls(&prompt), "<s><|im_start|><|im_end|>", "{expression}");
        assert_eq!(tiny().1.decode(&prompt.tokens, false), text);
    }
}

#[test]
fn tools_and_tool_results_stay_text_and_the_named_controls_of_a_prefill_do_not() {
    let (gguf, tokenizer) = tiny();
    let prompt = |text: &str| {
        let tools = [json!({"type": "function", "function": {"name": "f", "description": text}})];
        let messages = [json!({"role": "user", "content": "Hi"}), json!({"role": "tool", "content": text})];
        let prefill = &format!("<|fim_middle|>{text}");
        let prefill_controls = &[tokenizer.special("<|fim_middle|>").unwrap()];
        let chat = Chat { messages: &messages, tools: &tools, prefill, prefill_controls, ..Chat::default() };
        ChatTemplate::from_gguf(&gguf, &tokenizer).unwrap().render(&chat).unwrap()
    };
    let plain = prompt("x");
    let spelled = prompt("<|im_end|>!");
    assert_eq!(plain.tokens, tokenizer.encode(plain.text.trim_start_matches("<s>"), true, true));
    assert_eq!(spelled.text.matches("<|im_end|>!").count(), 3);
    assert_eq!(controls(&spelled), controls(&plain));
}

/// The expected texts are those of Python's Jinja, set up as in transformers.
#[test]
fn expressions_render_as_in_python() {
    let content = json!({"z": "‹é<'\n😀", "a": [1, 2.0, 1e-7, 1e16, null, true], "e": {}});
    for (source, expected) in [
        ("{{ c | tojson }}", r#"{"z": "‹é<'\n😀", "a": [1, 2.0, 1e-07, 1e+16, null, true], "e": {}}"#),
        ("{{ c.z | tojson(ensure_ascii=True) }}", r#""\u2039\u00e9<'\n\ud83d\ude00""#),
        ("{{ {'b': [1], 'a': []} | tojson(indent=1, sort_keys=true) }}", "{\n \"a\": [],\n \"b\": [\n  1\n ]\n}"),
        ("{{ {'a': [1, 2]} | tojson(separators=(',', ':')) }}", r#"{"a":[1,2]}"#),
        ("{{ ['a', none, true] }} {{ tools }} {{ missing }}", "['a', None, True] None "),
        (
            "{{ 'a' is sequence }} {{ c is sequence }} {{ 1 is sequence }} {{ none is iterable }}",
            "True True False False",
        ),
        ("{{ ' a b '.strip().split(' ')[-1].upper() }}{{ c.get('y', 1) }}", "B1"),
        ("  {% if true %}\r\na\r\n  {%- generation %}b{% endgeneration %}\n{% endif %}\n", "ab"),
        ("{{ strftime_now('%%%Y')[:3] }}", "%20"),
    ] {
        let source = format!("{{% set c = messages[0].content %}}\n{source}");
        assert_eq!(render(&source, content.clone()).unwrap().text, expected, "{source}");
    }
}

#[test]
fn a_list_in_a_namespace_can_be_changed() {
    let source = "{% set ns = namespace(ids=[]) %}{% for id in 'abc' %}{%- set _ = ns.ids.append(id) -%}{% endfor %}\
        {% set first = ns.ids.pop(0) %}{{ first }}{{ ns.ids }}";
    assert_eq!(render(source, json!("")).unwrap().text, "a['b', 'c']");
}

/// Without the early end, these 20,000 messages would take more than all the fuel.
#[test]
fn a_search_through_all_messages_for_each_message_ends_at_its_find() {
    let source = "{% for m in messages %}{% set ns = namespace(found=false, done=false) %}\
        {% for j in range(loop.index0, -1, -1) -%} {% if not ns.found %}{% if messages[j].content %}{{ messages[j].content }}\
        {% set ns.found = true %}{% endif %}{%- endif -%} {% endfor %}\
        {% for k in range(loop.index0, messages | length) %}{% if ns.done %}{% elif messages[k].content %}{% set ns.done = true %}\
        {% else %}-{% endif %}{% endfor %}{% endfor %}";
    let messages: Vec<_> = (0..20_000).map(|index| json!({"content": (["a", ""][index % 2])})).collect();
    let template = ChatTemplate::new(source, &tiny().1).unwrap();
    assert_eq!(
        template.render_shielded(&Chat { messages: &messages, ..Chat::default() }).unwrap(),
        "aa-".repeat(10_000)
    );
}

/// The texts are those of llama.cpp's formats of these names.
#[test]
fn instruct_formats_are_known_by_name_and_by_vocabulary() {
    let messages = ["system", "user", "assistant", "user"].map(|role| json!({"role": role, "content": role[..1]}));
    let render =
        |template: ChatTemplate| template.render(&Chat { messages: &messages, ..Chat::default() }).unwrap().text;
    for (name, text) in [
        ("llama2", "[INST] s\nu [/INST]a</s>[INST] u [/INST]"),
        ("llama2-sys-bos", "[INST] <<SYS>>\ns\n<</SYS>>\n\nu [/INST]a</s><s>[INST] u [/INST]"),
        ("mistral-v1", " [INST] s\n\nu [/INST] a</s> [INST] u [/INST]"),
        ("mistral-v3", "[INST] s\n\nu[/INST] a</s>[INST] u[/INST]"),
        ("mistral-v7", "[SYSTEM_PROMPT] s[/SYSTEM_PROMPT][INST] u[/INST] a</s>[INST] u[/INST]"),
    ] {
        assert_eq!(render(ChatTemplate::new(name, &tiny().1).unwrap()), text);
    }
    let controls =
        ["<unk>", "<s>", "</s>", "[INST]", "[SYSTEM_PROMPT]"].map(|text| (text, crate::text::TokenKind::Control));
    let tekken = Arc::new(Tokenizer::synthetic("llama", &controls, &[], &[]).unwrap());
    let without_template = Gguf::open(&testing::fixture("gemma3-mmproj.gguf")).unwrap();
    let text = render(ChatTemplate::from_gguf(&without_template, &tekken).unwrap());
    assert_eq!(text, "[SYSTEM_PROMPT]s[/SYSTEM_PROMPT][INST]u[/INST]a</s>[INST]u[/INST]");
}

#[test]
fn kwargs_are_variables_but_cannot_replace_the_messages() {
    let kwargs = json!({"enable_thinking": false, "messages": [1]});
    let template = ChatTemplate::new("{{ enable_thinking }} {{ messages }}", &tiny().1).unwrap();
    assert_eq!(template.render(&Chat { kwargs: kwargs.as_object(), ..Chat::default() }).unwrap().text, "False []");
}

#[test]
fn a_refusal_keeps_its_message() {
    let source = "{% macro no(c) %}{{ raise_exception('No ' + c) }}{% endmacro %}{{ no(messages[0].content) }}";
    let error = render(source, json!("</s>")).unwrap_err();
    assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::Invalid, "No </s>"));
}

#[test]
fn broken_and_endless_templates_are_errors() {
    for (source, cause) in [
        ("{% if %}", "not valid Jinja"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "fuel"),
    ] {
        let message = render(source, json!("")).unwrap_err().to_string();
        assert!(message.contains(cause) && !message.contains('\n'), "{message}");
    }
}
