//! Images, through Gemma 3's projector.

use base64::prelude::*;
use serde_json::{Value, json};

use crate::support::{Server, fixture, record, refusal, segno, start_on, with};

const MARKER: &str = "<__media__>";
/// A screen of 9000 by 9000 with a frame of one pixel.
const HUGE_GIF: &[u8] = b"GIF89a\x28\x23\x28\x23\x80\0\0\0\0\0\xFF\xFF\xFF,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;";

fn image(name: &str) -> String {
    BASE64_STANDARD.encode(std::fs::read(fixture(name)).unwrap())
}

fn prompt(text: &str, letters: &str) -> Value {
    let images: Vec<_> = letters.chars().map(|letter| image(&format!("image-{letter}.png"))).collect();
    json!({"prompt_string": text, "multimodal_data": images})
}

fn start(flags: &[&str]) -> Server {
    Server::start("gemma3", &[&["--mmproj", &fixture("gemma3-mmproj.gguf"), "--metrics"], flags].concat())
}

/// `cache_n` and `prompt_n`.
fn ask(server: &Server, prompt: &Value) -> [u64; 2] {
    let reply = server.ok("/completion", &json!({"prompt": prompt, "n_predict": 2, "temperature": 0, "id_slot": 0}));
    ["cache_n", "prompt_n"].map(|name| reply["timings"][name].as_u64().unwrap())
}

fn assert_cases_match(device: &str, flags: &[&str]) {
    let projector = fixture("gemma3-mmproj.gguf");
    let Some(server) = start_on(device, "gemma3", &[&["--mmproj", &projector, "-c", "512"], flags].concat()) else {
        return;
    };
    for (case, letters) in record("gemma3-vision")["cases"].as_array().unwrap().iter().zip(["a", "ab"]) {
        for (index, prefix) in case["prefixes"].as_array().unwrap().iter().enumerate() {
            let reply = server.assert_matches(prompt(prefix.as_str().unwrap(), letters), case, index);
            assert_eq!(reply["tokens_evaluated"], case["positions"][index].as_u64().unwrap() + 1);
        }
    }
}

#[test]
fn host_backends_match_transformers() {
    assert_cases_match("reference", &[]);
    // A step grows to hold an image.
    assert_cases_match("cpu", &["-ub", "7", "-md", &fixture("mamba.gguf")]);
    assert_cases_match("cpu,reference", &["-ts", "1,1"]);
}

#[test]
fn cuda_matches_transformers() {
    assert_cases_match("cuda", &[]);
}

#[test]
fn wgpu_matches_transformers() {
    assert_cases_match("wgpu", &[]);
}

#[test]
fn every_dialect_gives_the_same_prompt() {
    let server = start(&["-c", "512"]);
    let case = &record("gemma3-vision")["cases"][0];
    let [_, length] = ask(&server, &prompt(case["prompt"].as_str().unwrap(), "a"));
    let data = image("image-a.png");
    let kinds = ["text", "input_text"];
    let url = format!("data:image/png;base64,{data}");
    let messages = |kind: &str, image: Value| {
        let text = |text| json!({"type": kind, "text": text});
        json!([{"role": "user", "content": [text("Look at this: "), image, text(" What is in the picture?")]}])
    };
    let openai = json!({"messages": messages(kinds[0], json!({"type": "image_url", "image_url": {"url": url}}))});
    let responses = json!({"input": messages(kinds[1], json!({"type": "input_image", "image_url": url}))});
    let source = json!({"type": "base64", "media_type": "image/png", "data": data});
    let anthropic = json!({"messages": messages(kinds[0], json!({"type": "image", "source": source}))});
    for (path, body, cached) in [
        ("/v1/chat/completions", &openai, "/usage/prompt_tokens_details/cached_tokens"),
        ("/v1/responses", &responses, "/usage/input_tokens_details/cached_tokens"),
        ("/v1/messages", &anthropic, "/usage/cache_read_input_tokens"),
    ] {
        let reply = server.ok(path, &with(body, json!({"max_tokens": 1})));
        assert_eq!(reply.pointer(cached).unwrap(), length - 1, "{path}");
    }
    assert_eq!(server.ok("/apply-template", &openai)["prompt"], case["prompt"]);
    assert_eq!(server.ok("/v1/messages/count_tokens", &anthropic)["input_tokens"], length);
    assert_eq!(server.get("/props").ok()["modalities"]["vision"], true);
    assert_eq!(server.get("/models").ok()["models"][0]["capabilities"], json!(["completion", "multimodal"]));
    // In a message the marker is only text.
    server.ok("/v1/messages", &json!({"messages": [{"role": "user", "content": MARKER}], "max_tokens": 1}));
}

#[test]
fn image_is_cached_by_its_content_through_files_and_restarts() {
    let folder = tempfile::tempdir().unwrap();
    let text = format!("One {MARKER} and {MARKER} so{}", " the".repeat(60));
    let [slots, disk] = [folder.path().to_owned(), folder.path().join("disk")].map(|path| path.display().to_string());
    let [_, length] = ask(&start(&["-c", "512"]), &prompt(&text, "ab"));
    // The prompt nearly fills the context.
    let flags = ["-c", &(length + 3).to_string(), "--slot-save-path", &slots];
    let encoded = |server: &Server| server.metric("segno:images_encoded_total");
    let assert_reuse = |server: &Server| {
        let before = encoded(server);
        assert_eq!((ask(server, &prompt(&text, "ab")), encoded(server)), ([length - 1, 1], before));
        let count =
            |text: &str| server.ok("/tokenize", &json!({"content": text}))["tokens"].as_array().unwrap().len() as u64;
        // With BOS, and the image's opening token.
        let first = count("One ") + 2;
        assert_eq!(ask(server, &prompt(&text, "aa"))[0], first + 36 + 2 + count(" and "));
        assert_eq!(ask(server, &prompt(&text, "ba"))[0], first);
    };

    let live = start(&[&flags[..], &["--cache-disk", &disk]].concat());
    ask(&live, &prompt(&text, "ab"));
    for action in ["save", "erase", "restore"] {
        live.slot_action(0, action, "images");
    }
    assert_eq!((ask(&live, &prompt(&text, "ab")), encoded(&live)), ([length - 1, 1], 2.0));
    assert!(live.terminate().success());
    assert_reuse(&start(&[&flags[..], &["--cache-disk", &disk]].concat()));
    let restored = start(&flags);
    restored.slot_action(1, "restore", "images");
    assert_reuse(&restored);

    let words = json!("Only words here");
    ask(&restored, &words);
    restored.slot_action(0, "save", "text");
    let blind = Server::start("gemma3", &flags);
    blind.slot_action(0, "restore", "text");
    blind.refuses(
        "/slots/0?action=restore",
        &json!({"filename": "images"}),
        "Cannot restore media tokens without an mmproj",
    );
    assert_eq!(ask(&blind, &words)[1], 1);
}

#[test]
fn bad_images_are_refused() {
    let server = start(&["-c", "512"]);
    let whole = image("image-a.png");
    for (text, images, words) in [
        (MARKER, json!(["not base64!"]), "multimodal_data[0]: the image is not valid base64"),
        (MARKER, json!([whole[..400]]), "not a whole PNG"),
        (MARKER, json!([BASE64_STANDARD.encode(HUGE_GIF)]), "9000x9000 pixels: the limit is"),
        (MARKER, json!([]), "0 images, and the prompt has 1"),
        ("none", json!([whole]), "1 images, and the prompt has 0"),
    ] {
        server.refuses("/completion", &json!({"prompt": {"prompt_string": text, "multimodal_data": images}}), words);
    }
    let url = format!("{}/a.png", server.url);
    for (path, part) in [
        ("/v1/chat/completions", json!({"type": "image_url", "image_url": {"url": url}})),
        ("/v1/messages", json!({"type": "image", "source": {"type": "url", "url": url}})),
    ] {
        server.refuses(path, &json!({"messages": [{"role": "user", "content": [part]}]}), "fetches no URL");
    }
    let blind = start(&["-c", "512", "--no-mmproj"]);
    blind.refuses("/completion", &json!({"prompt": prompt(MARKER, "a")}), "--mmproj");
}

#[test]
fn projector_of_another_width_is_refused() {
    let model = fixture("llama.gguf");
    let projector = fixture("gemma3-mmproj.gguf");
    let message = refusal(&mut segno(&["-m", &model, "--mmproj", &projector, "--device", "cpu", "--port", "0"]));
    assert!(message.contains("width 128, and the model takes 256"), "{message}");
}

#[test]
fn a_repository_brings_its_projector_unless_that_is_declined() {
    let cache = tempfile::tempdir().unwrap();
    let folder = cache.path().join("o/r");
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::copy(fixture("gemma3.gguf"), folder.join("model-F16.gguf")).unwrap();
    std::fs::copy(fixture("gemma3-mmproj.gguf"), folder.join("mmproj-F16.gguf")).unwrap();
    for (flags, sees) in [(&[][..], true), (&["--no-mmproj"], false)] {
        let mut command = segno(&["-hf", "o/r:F16", "--offline", "--device", "cpu", "-t", "1", "-c", "512"]);
        let server = Server::spawn(command.args(flags).env("SEGNO_CACHE", cache.path())).unwrap();
        assert_eq!(server.get("/props").ok()["modalities"]["vision"], sees);
    }
}

#[test]
fn media_path_opens_its_own_files_and_no_others() {
    let outer = tempfile::tempdir().unwrap();
    let folder = outer.path().join("media");
    std::fs::create_dir_all(folder.join("été")).unwrap();
    for copy in [folder.join("été/a b.png"), outer.path().join("outside.png")] {
        std::fs::copy(fixture("image-a.png"), copy).unwrap();
    }
    #[cfg(unix)]
    std::os::unix::fs::symlink("../outside.png", folder.join("link.png")).unwrap();
    std::fs::File::create(folder.join("huge.png")).unwrap().set_len(33 << 20).unwrap();
    let chat = |url: &str| {
        let content = json!([{"type": "image_url", "image_url": {"url": url}}]);
        json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1})
    };
    let server = start(&["--media-path", folder.to_str().unwrap()]);
    let route = "/v1/chat/completions";
    server.ok(route, &chat(&image("image-a.png")));
    for url in ["file://été/a b.png", "file:////été//a b.png"] {
        assert_eq!(server.ok(route, &chat(url))["timings"]["prompt_n"], 1);
    }
    for path in ["../outside.png", outer.path().join("outside.png").to_str().unwrap(), "link.png", "été", "absent", ""]
    {
        server.refuses(route, &chat(&format!("file://{path}")), "no such file under --media-path");
    }
    server.refuses(route, &chat("file://huge.png"), "larger than 32 MiB");
    start(&[]).refuses(route, &chat("file://été/a b.png"), "no file without --media-path");
}
