use super::*;

const TURNS: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls or [] %}\
    <tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}";

fn format(source: &str) -> ChatFormat {
    ChatFormat::new(ChatTemplate::new(source, &vocabulary()).unwrap())
}

fn prompt(format: &ChatFormat, messages: &[Message], tools: &[Tool]) -> Prompt {
    let conversation = Conversation { messages: messages.into(), tools: tools.into(), ..Conversation::default() };
    format.prepare(conversation, &Map::new()).unwrap_or_else(|error| panic!("{error}: {messages:?}")).0
}

/// A message for each letter: system, user, assistant, a call and a tool's result. Each says its place.
fn history(letters: &str) -> Vec<Message> {
    let message = |(place, letter)| {
        let text = format!("<{place}>");
        let call = ToolCall {
            id: "1".into(),
            name: "f".into(),
            arguments: Map::from_iter([("s".into(), text.clone().into())]),
        };
        match letter {
            's' => Message::new(Role::System, text),
            'u' => Message::new(Role::User, text),
            'a' => Message::new(Role::Assistant, text),
            'c' => Message { calls: vec![call], ..Message::new(Role::Assistant, "") },
            _ => Message { call_id: "1".into(), ..Message::new(Role::Tool, text) },
        }
    };
    letters.char_indices().map(message).collect()
}

#[test]
fn a_strict_template_shows_every_message_of_any_history_and_its_prefix_stays() {
    let alternates = "{% for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}\
        {% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Alternate') }}{% endif %}{% endfor %}";
    let needs_query = "{% set ns = namespace(asked=false) %}{% for m in messages if m.role == 'user' %}\
        {% if not m.content.startswith('<tool_response>') %}{% set ns.asked = true %}{% endif %}{% endfor %}\
        {% if not ns.asked %}{{ raise_exception('No query') }}{% endif %}";
    let pairs_results = "{% for m in messages %}{% set before = loop.previtem or {} %}\
        {% if before.tool_calls and m.role != 'tool' or m.role == 'tool' and not before.tool_calls and before.role != 'tool' %}\
        {{ raise_exception('Unpaired') }}{% endif %}{% endfor %}";
    let mut random = fastrand::Rng::with_seed(2);
    for rule in [alternates, needs_query, pairs_results] {
        let format = format(&format!("{rule}{{{{ tools | tojson }}}}{TURNS}"));
        assert!(format.abilities.writes_calls);
        let random_letters = (0..60).map(|_| {
            (0..6).filter_map(|_| random.choice("suuaact".as_bytes())).map(|&letter| char::from(letter)).collect()
        });
        for letters in random_letters.chain(["uu", "sct", "stc"].map(String::from)) {
            let text = prompt(&format, &history(&letters), &[tool()]).text;
            let mut rest = text.as_str();
            for place in 0..letters.len() {
                rest = rest.split_once(&format!("<{place}>")).unwrap_or_else(|| panic!("{letters}: {text}")).1;
            }
        }
        for letters in ["uu", "sct", "st", "ucu", "sau"] {
            let [first, next] =
                [letters, &format!("{letters}ctau")].map(|letters| prompt(&format, &history(letters), &[tool()]));
            assert!(next.text.starts_with(&first.text), "{}\n{}", first.text, next.text);
        }
    }
}

#[test]
fn only_the_tool_that_a_template_trips_on_is_mended() {
    let tools = "{% for t in tools or [] %}{{ t.function.description }}{% for k, p in t.function.parameters.properties | items %}\
        {{ k }}{% if p.enum and p.default is defined %}{{ ' = ' + p.default }}{% endif %}{{ p | tojson }}\
        {% if p.odd %}{{ raise_exception('Odd') }}{% endif %}{% endfor %}{% endfor %}";
    let with = |property: Value| tool_with(json!({"type": "object", "properties": {"a": property}}));
    let declared =
        [json!({"type": "integer", "enum": [1, 2], "default": 1}), json!({"default": 3}), json!({"odd": 4})].map(with);
    let text = prompt(&format(&format!("{tools}{TURNS}")), &history("u"), &declared).text;
    for shown in
        [r#"a = 1{"type": "integer", "enum": [1, 2], "default": "1"}"#, r#"a{"default": 3}"#, r#"{"a":{"odd":4}}"#]
    {
        assert!(text.contains(shown), "{text}");
    }
}

#[test]
fn a_template_without_tools_is_taught_a_form() {
    let format = format("chatml");
    let text = prompt(&format, &history("uct"), &[tool()]).text;
    let turns: Vec<_> = text.split("<|im_end|>\n<|im_start|>").collect();
    assert!(
        turns[0].contains("Does things") && turns[0].contains(r#"{"name": "the tool's name", "arguments": {...}}"#)
    );
    let shape = shape(&format, vec![tool()], ToolChoice::Auto);
    assert_eq!(parse(&shape, turns[2].strip_prefix("assistant\n").unwrap()), json!([{"f": {"s": "<1>"}}]));
    assert_eq!(turns[3], "user\n<tool_response>\n<2>\n</tool_response>");
}

#[test]
fn calls_that_a_template_leaves_out_are_written_in_its_familys_form_and_tokens() {
    let turns = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}{% endif %}</s>{% endfor %}";
    let mut messages = history("uct");
    messages[2].content = "<|tool_call_start|>".into();
    let python = prompt(&format(&format!("List of tools: {{{{ tools | tojson }}}}{turns}")), &messages, &[tool()]);
    assert!(
        python.text.contains("<assistant><|tool_call_start|>[f(s=\"<1>\")]<|tool_call_end|></s><tool>"),
        "{}",
        python.text
    );
    let start = vocabulary().special("<|tool_call_start|>").unwrap();
    assert_eq!(python.tokens.iter().filter(|&&token| token == start).count(), 1);

    let in_field = prompt(&format(&format!("{{# <|/tool|> #}}{turns}")), &messages, &[tool()]).text;
    assert!(in_field.starts_with(r#"<system><|tool|>[{"name":"f""#), "{in_field}");
    assert!(
        in_field.contains(r#"<|tool_call|>[{"name": "f", "arguments": {"s": "<1>"}}]<|/tool_call|>"#),
        "{in_field}"
    );
}
