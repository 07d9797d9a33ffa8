use super::*;

#[test]
fn each_grammar_admits_a_call_and_nothing_else() {
    let tokenizer = vocabulary();
    for family in &FAMILIES {
        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let is_auto = choice == ToolChoice::Auto;
            let speaker = Speaker::new(&shape(&family.format(&tokenizer), vec![tool()], choice), &tokenizer);
            let text = family.sample;
            assert_eq!(speaker.writes(text), format!("{text}</s>"));
            assert_eq!(speaker.may_write("Hello"), is_auto);
            let misnamed = text.replace("function", "F").replace('f', "g").replace('F', "function");
            // Without a tag, only a declared name shows that it is a call.
            assert_eq!(speaker.may_write(&misnamed), is_auto && family.name == "bare object", "{misnamed}");
            for wrong in [&text.replace('1', "x"), &text[..text.find('é').unwrap()]] {
                assert!(!speaker.may_write(wrong), "{wrong}");
            }
        }
    }
}

#[test]
fn text_and_reasoning_stay_free_around_calls() {
    let call = r#"<tool_call>{"name": "f", "arguments": {"s": ""}}</tool_call>"#;
    let speaker = Speaker::new(&auto("object"), &vocabulary());
    assert!(speaker.may_write(&format!("<think>A <tool_call> no.</think>See `<tool_call>`. {call} And {call} done.")));
    assert!(!speaker.may_write(&format!("{call} And <tool_call> no")));
    let single = Speaker::new(&Shape { single_call: true, ..auto("object") }, &vocabulary());
    assert!(single.may_write(call) && !single.may_write(&call.repeat(2)));
}

#[test]
fn a_token_that_opens_a_call_and_goes_astray_in_it_is_refused() {
    let tokenizer = vocabulary();
    let speaker = Speaker::new(&auto("padded tags"), &tokenizer);
    let mut sampler = speaker.sampler(1);
    let favour = |pieces: &[&[u8]]| {
        let rank = |id| pieces.iter().position(|&piece| piece == tokenizer.piece(Token(id), true));
        (0..tokenizer.vocab_size() as u32)
            .map(|id| rank(id).map_or(0.0, |rank| 99.0 - 30.0 * rank as f32))
            .collect::<Vec<_>>()
    };
    for byte in b"<function".chunks(1) {
        sampler.sample(&mut favour(&[byte])).unwrap();
    }
    assert_eq!(tokenizer.piece(sampler.sample(&mut favour(&[b"=g", b"=f"])).unwrap().token, true), b"=f");
}

/// Schemas as zod, pydantic and MCP servers write them, with arguments that they admit and that they do not.
#[test]
fn arguments_are_held_to_their_schema_in_any_order_and_a_keyword_costs_only_itself() {
    let tokenizer = vocabulary();
    let properties = json!({
        "colour": {"type": "string", "enum": ["red", "blue"]},
        "count": {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991_i64},
        "mail": {"type": "string", "format": "mail", "pattern": "^(?!\\.)[a-z.]+@[a-z]+$"},
        "twice": {"type": "string", "pattern": "^(a)\\1$", "maxLength": 3},
        "size": {"anyOf": [{"type": "number", "minimum": 2, "maximum": 1}, {"type": "null"}], "default": null},
        "tree": {"allOf": [{"$ref": "#/$defs/Tree"}], "description": "A tree"},
        "lost": {"$ref": "#/nowhere"},
        "flags": {"type": "object", "additionalProperties": {"type": "boolean"}, "propertyNames": {"type": "string"}},
        "pair": {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2, "uniqueItems": true},
    });
    let branches = json!({"type": "array", "items": {"$ref": "#/$defs/Tree"}});
    let tree =
        json!({"type": "object", "properties": {"id": {"type": "integer"}, "kids": branches}, "required": ["id"]});
    let tool =
        tool_with(json!({"type": "object", "properties": properties, "required": ["colour"], "$defs": {"Tree": tree}}));
    let good = [
        json!({"pair": [1, 2], "count": 3, "colour": "blue", "mail": "a.b@c", "twice": "aa", "size": 2.5}),
        json!({"tree": {"kids": [{"id": 2}], "id": 1}, "colour": "red", "lost": "x", "flags": {"a": true}}),
    ];
    let bad = [
        json!({"colour": "teal"}),
        json!({"count": 3}),
        json!({"colour": "red", "count": 0}),
        json!({"colour": "red", "other": 1}),
        json!({"colour": "red", "pair": [1]}),
        json!({"colour": "red", "tree": {"id": 1, "kids": [{}]}}),
    ];
    for family in &FAMILIES {
        let format = family.format(&tokenizer);
        let speaker = Speaker::new(&shape(&format, vec![tool.clone()], ToolChoice::Auto), &tokenizer);
        let write = |arguments: &Value| written(&format, std::slice::from_ref(arguments));
        for text in good.iter().map(write) {
            assert_eq!(speaker.writes(&text), format!("{text}</s>"));
        }
        let unmatched = [json!({"colour": "red", "mail": "nobody"}), json!({"colour": "red", "twice": "aaaa"})];
        let is_json = format.markup.forms[0].arguments == form::Arguments::Json;
        for text in bad.iter().chain(unmatched.iter().filter(|_| is_json)).map(write) {
            assert!(!speaker.may_write(&text), "{text}");
        }
    }
}

#[test]
fn whatever_a_random_model_is_let_to_write_is_a_whole_call_of_the_right_types() {
    let tokenizer = vocabulary();
    let mut tool = tool();
    tool.parameters["properties"]["s"]["enum"] = json!(["a b", "1"]);
    let mut random = fastrand::Rng::with_seed(3);
    for family in &FAMILIES {
        let shape = shape(&family.format(&tokenizer), vec![tool.clone()], ToolChoice::Named("f".into()));
        let speaker = Speaker::new(&Shape { may_think: false, ..shape.clone() }, &tokenizer);
        for seed in 0..12 {
            let mut sampler = speaker.sampler(seed);
            let mut noise = || (0..tokenizer.vocab_size()).map(|_| 8.0 * random.f32()).collect::<Vec<_>>();
            let tokens = std::iter::repeat_with(|| sampler.sample(&mut noise()).unwrap().token);
            let tokens: Vec<_> =
                tokens.take(5000).take_while(|&token| !tokenizer.is_end_of_generation(token)).collect();
            let text = tokenizer.decode(&tokens, true);
            let parts = parse(&shape, &text);
            let [part] = &parts.as_array().unwrap()[..] else { panic!("{text:?} gives {parts}") };
            let Value::Object(arguments) = &part["f"] else { panic!("{text:?} gives {parts}") };
            let is_right = |(key, value): (&String, &Value)| match key.as_str() {
                "n" => value.is_number(),
                "v" => value.as_array().is_some_and(|items| items.iter().all(Value::is_boolean)),
                _ => key == "s" && (value == "a b" || value == "1"),
            };
            assert!(arguments.contains_key("s") && arguments.iter().all(is_right), "{text:?} gives {parts}");
        }
    }
}
