use super::*;

#[test]
fn each_form_is_parsed_however_it_streams() {
    for Family { name, sample, .. } in FAMILIES {
        assert_eq!(parse(&auto(name), sample), json!([{"reasoning": "Hm"}, {"f": {"n": 1, "s": "é}"}}]), "{name}");
    }
}

#[test]
fn arguments_arrive_as_they_are_written() {
    for Family { name, sample, .. } in FAMILIES {
        let parts = Parser::new(&auto(name), ReasoningFormat::Apart).push(&sample[..sample.find("é}").unwrap() + 2]);
        let [_, ReplyPart::Call(call)] = &parts[..] else { panic!("{name}: {parts:?}") };
        assert_eq!((call.arguments.as_str(), call.is_whole), (r#"{"n":1,"s":"é"#, false), "{name}");
    }
}

#[test]
fn a_call_that_is_cut_anywhere_leaves_no_markup_and_no_wrong_arguments() {
    for Family { name, sample, .. } in FAMILIES.iter().filter(|family| family.name != "bare object") {
        let shape = auto(name);
        // One character alone may be an answer's.
        let start = sample.find("Hm").unwrap() + 2;
        for (end, _) in sample.char_indices().filter(|&(end, _)| end >= start) {
            let parts = parse_as(&shape, &sample[..end], ReasoningFormat::Apart, true);
            for part in &parts.as_array().unwrap()[1..] {
                let is_start = |json: &str| r#"{"n":1,"s":"é}"}"#.starts_with(json);
                let is_right = part["f"].as_str().is_some_and(is_start) || part["f"] == json!({"n": 1, "s": "é}"});
                assert!(is_right || part.as_str().is_some_and(|text| text.chars().count() == 1), "{name}: {parts}");
            }
        }
    }
}

#[test]
fn a_call_to_an_undeclared_tool_is_text() {
    for family in &FAMILIES {
        let shape = shape(&family.format(&vocabulary()), vec![Tool { name: "g".into(), ..tool() }], ToolChoice::Auto);
        let parts = parse(&shape, family.sample);
        assert!(parts.as_array().unwrap().len() == 2 && parts[1].as_str().unwrap().contains('é'), "{parts}");
    }
}

#[test]
fn a_tagged_argument_loses_one_newline_on_each_side_and_is_typed_by_the_schema() {
    let mut tool = tool();
    tool.parameters["properties"]["u"] = json!({"anyOf": [{"type": "string"}, {"type": "null"}]});
    let shape = shape(&family("padded tags").format(&vocabulary()), vec![tool], ToolChoice::Auto);
    for (key, raw, value) in [
        ("s", "\n  a\n\n", json!("  a\n")),
        ("s", "\n12\n", json!("12")),
        ("s", "\n\n", json!("")),
        ("s", "\na</parameter>b\n", json!("a</parameter>b")),
        ("s", "\n<parameter=x>\n</function>\n", json!("<parameter=x>\n</function>")),
        ("n", "\n12\n", json!(12)),
        ("v", "\n[True, false]\n", json!([true, false])),
        ("u", "\nNone\n", json!(null)),
        ("u", "\nnull and void\n", json!("null and void")),
    ] {
        let text = format!("<tool_call>\n<function=f>\n<parameter={key}>{raw}</parameter>\n</function>\n</tool_call>");
        assert_eq!(parse(&shape, &text), json!([{"f": {key: value}}]));
    }
}

#[test]
fn slips_are_read_where_their_meaning_is_plain_and_no_grammar_stands_in_their_way() {
    let tokenizer = vocabulary();
    let properties = json!({"s": {"type": "string"}, "First Step": {"type": "array", "items": {"enum": ["red"]}}});
    let tool = tool_with(json!({"type": "object", "properties": properties, "required": ["s", "First Step"]}));
    for (name, text) in [
        (
            "padded tags",
            "<tool_call>\n<function=f>\n<parameter=s>\na\nb\n<parameter=First Step>\n[\"red\"]\n</parameter>\n</function>\n</tool_call>",
        ),
        (
            "padded tags",
            "<function=f>\n<parameter=First Step>[\"red\"]</parameter><parameter=s>\na\nb\n</function>\n</tool_call>",
        ),
        ("padded tags", r#"{"name": "f", "arguments": {"s": "a\nb", "First Step": ["red"]}}"#),
        ("own quotes", "<|tool_call>call:f{First Step:['red'],s:<|\"|>a\nb<|\"|>}<tool_call|>"),
        ("object", r#"{"name": "f", "arguments": {"s": "a\nb", "First Step": ["red"]}}"#),
        ("object", "```json\n{\"name\": \"f\", \"arguments\": {\"s\": \"a\\nb\", \"First Step\": [\"red\"]}}\n```"),
        ("object", "<tool_call>{\"name\":\"f\",\"arguments\":{\"s\":\"a\nb\",\"First Step\":[\"red\"]}}</tool_call>"),
        (
            "bare object",
            r#"{"type": "function", "parameters": "{\"s\": \"a\\nb\", \"First Step\": [\"red\"]}", "name": "f"}"#,
        ),
    ] {
        let shape = shape(&family(name).format(&tokenizer), vec![tool.clone()], ToolChoice::Auto);
        assert_eq!(parse(&shape, text), json!([{"f": {"s": "a\nb", "First Step": ["red"]}}]), "{text}");
        assert_eq!(Speaker::new(&shape, &tokenizer).writes(text), format!("{text}</s>"));
    }
}

#[test]
fn escapes_mean_what_they_do_in_json_and_a_stray_backslash_stays() {
    let text = r#"<tool_call>{"name": "f", "arguments": {"s": "\ud83d\ude00\u00e9\t\"\\ \d \ud83d!"}}</tool_call>"#;
    assert_eq!(parse(&auto("object"), text), json!([{"f": {"s": "😀é\t\"\\ \\d \u{FFFD}!"}}]));
}

#[test]
fn a_call_quoted_in_reasoning_stays_text_unless_the_reply_ends_with_it() {
    let shape = auto("object");
    let call = r#"<tool_call>{"name": "f", "arguments": {}}</tool_call>"#;
    for quoted in ["<tool_call>", call] {
        let thought = format!("I could write {quoted} here.");
        assert_eq!(parse(&shape, &format!("<think>{thought}</think>No.")), json!([{"reasoning": thought}, "No."]));
    }
    assert_eq!(parse(&shape, &format!("<think>Hm\n{call}")), json!([{"reasoning": "Hm"}, {"f": {}}]));
}

#[test]
fn plain_answers_pass_unchanged() {
    for Family { name, .. } in FAMILIES {
        let shape = auto(name);
        let fenced = "```json\n{\"name\": \"f\", \"arguments\": {}}\n```\nis how.";
        let tags = "Write the <think> tag, or `<think>`:\n```\n<think>\n```";
        for text in ["  a < b [c] <tool \n", r#"{"answer": {"name": "f"}}"#, r#"{"name": "f", "age": 3}"#, fenced, tags]
        {
            assert_eq!(parse(&shape, text), json!([text]), "{name}");
        }
    }
}

#[test]
fn reasoning_may_come_in_several_blocks_and_its_marks_are_hidden() {
    for (name, text, parts) in [
        ("own quotes", "Yes<|channel>thought\n<channel|>", json!(["Yes"])),
        ("own quotes", "<|channel><|channel>thought\n<channel|>Yes<channel|>", json!(["Yes"])),
        ("object", "<think>a</think>b\n<think>c</think>d", json!([{"reasoning": "a"}, "b\n", {"reasoning": "c"}, "d"])),
        (
            "framed",
            "<|START_THINKING|>a<|END_THINKING|><|START_RESPONSE|>b<|END_RESPONSE|>",
            json!([{"reasoning": "a"}, "b"]),
        ),
        (
            "channels",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b",
            json!([{"reasoning": "a"}, "b"]),
        ),
    ] {
        assert_eq!(parse(&auto(name), text), parts);
    }
}

#[test]
fn a_pair_of_reasoning_tags_is_found_in_what_a_template_writes() {
    let source = "{% for m in messages %}{% if m.reasoning_content %}<x:muse>{{ m.reasoning_content }}</x:muse>{% endif %}\
        {{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}{{ '<x:muse>\n' }}{% endif %}";
    let shape =
        shape(&ChatFormat::new(ChatTemplate::new(source, &vocabulary()).unwrap()), Vec::new(), ToolChoice::Auto);
    assert_eq!(parse(&shape, "a</x:muse>b"), json!([{"reasoning": "a"}, "b"]));
    assert_eq!(parse_as(&shape, "a</x:muse>b", ReasoningFormat::Inline, false), json!(["<x:muse>\na</x:muse>b"]));
}

#[test]
fn an_answer_under_a_schema_may_stand_in_a_code_block_which_is_dropped() {
    let tokenizer = vocabulary();
    let shape = Shape { is_json: true, tools: [].into(), ..auto("object") };
    let answer = Constraint::JsonSchema(json!({"type": "array"}));
    let grammar =
        Progress::whole(&Constraint::Reply(shape.reply_grammar(&[]).unwrap(), Some(answer.into())), &tokenizer);
    let speaker = Speaker { shape: shape.clone(), grammar: grammar.unwrap(), tokenizer };
    for text in ["```json\n[\"```\"]\n```", "[\"```\"]"] {
        assert!(speaker.may_write(text), "{text}");
        assert_eq!(parse(&shape, text), json!(["[\"```\"]"]));
    }
}

#[test]
fn a_line_that_a_template_starts_every_answer_with_is_dropped() {
    let source = "{% for m in messages %}>{{ 'all\n' if m.role == 'assistant' }}{{ m.content }}</s>{% endfor %}\
        {{ '>' if add_generation_prompt }}";
    let shape =
        shape(&ChatFormat::new(ChatTemplate::new(source, &vocabulary()).unwrap()), Vec::new(), ToolChoice::Auto);
    assert_eq!([parse(&shape, "all\nall\n"), parse(&shape, "also")], [json!(["all\n"]), json!(["also"])]);
}

/// [`parse_as`] checks that the pieces change nothing, and that a whole call's arguments are JSON.
#[test]
fn spliced_replies_are_read_alike_however_they_stream() {
    let mut random = fastrand::Rng::with_seed(4);
    let mut faults = Vec::new();
    for Family { name, sample, .. } in FAMILIES {
        let shape = auto(name);
        let edges: Vec<_> = sample.match_indices(|c: char| !c.is_alphanumeric()).map(|(at, _)| at).collect();
        for _ in 0..400 {
            let mut piece = || {
                let edges = [0, 1].map(|_| *random.choice(&edges).unwrap());
                let stray = random.choice(["", "", "", " ", "\n", "a", "`", "\\", "\""]).unwrap();
                [&sample[edges[0].min(edges[1])..edges[0].max(edges[1])], stray].concat()
            };
            let middle = [piece(), piece()].concat();
            let [start, end] = [0, 1].map(|_| *random.choice(&edges).unwrap());
            let text = [&sample[..start], &middle, &sample[end..]].concat();
            let format = random.choice([ReasoningFormat::Apart, ReasoningFormat::Inline]).unwrap();
            let is_cut = random.bool();
            let read = std::panic::AssertUnwindSafe(|| parse_as(&shape, &text, format, is_cut));
            faults.extend(std::panic::catch_unwind(read).err().map(|_| (name, format, is_cut, text.clone())));
        }
    }
    assert!(faults.is_empty(), "{} faults, such as {:?}", faults.len(), faults[0]);
}
