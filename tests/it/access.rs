//! Keys, origins and hosts.

use serde_json::json;

use crate::support::Server;

#[test]
fn a_key_from_the_flag_or_the_file_opens_every_route_but_health_needs_none() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{FEFF}two\r\n\r\n# not a key\r\n").unwrap();
    let server = Server::start("llama", &["--api-key", "one", "--api-key-file", file.path().to_str().unwrap()]);
    for (header, status) in [
        (("authorization", "Bearer one"), 200),
        (("x-api-key", "two"), 200),
        (("authorization", "Bearer on"), 401),
        (("x-api-key", "# not a key"), 401),
        (("x-api-key", ""), 401),
    ] {
        assert_eq!(server.send("GET", "/props", &[header], b"").status, status, "{header:?}");
    }
    assert_eq!([server.get("/health").status, server.get("/slots").status], [200, 401]);
    let error = json!({"type": "authentication_error", "message": "Invalid API Key"});
    assert_eq!(server.post("/v1/messages", &json!({})).json(), json!({"type": "error", "error": error}));
}

#[test]
fn only_listed_pages_may_call() {
    let server = Server::start("llama", &["--cors-origins", "https://app.example"]);
    for (header, status) in [
        (("origin", "https://app.example"), 200),
        (("origin", server.url.as_str()), 200),
        (("origin", "https://other.example"), 403),
        (("origin", "null"), 403),
        (("host", "rebound.example"), 403),
        (("sec-fetch-site", "cross-site"), 403),
    ] {
        let reply = server.send("POST", "/tokenize", &[header], b"{}");
        let is_shared = reply.headers.contains_key("access-control-allow-origin");
        assert_eq!((reply.status, is_shared), (status, header.1 == "https://app.example"), "{header:?}");
    }
    let preflight = server.send("OPTIONS", "/completion", &[("origin", "https://app.example")], b"");
    assert!(preflight.headers["access-control-allow-methods"].to_str().unwrap().contains("POST"));
}

#[test]
fn a_prefix_moves_every_route() {
    let server = Server::start("llama", &["--api-prefix", "/llm/"]);
    assert_eq!([server.get("/llm/v1/models").status, server.get("/v1/models").status], [200, 404]);
}

#[test]
fn the_page_needs_no_key_follows_the_prefix_and_can_be_turned_off() {
    let server = Server::start("llama", &["--api-key", "made-up", "--api-prefix", "/llm"]);
    for path in ["/llm", "/llm/", "/llm/ui/main.js"] {
        assert!(server.get(path).headers["content-security-policy"].to_str().unwrap().contains("default-src 'none'"));
    }
    assert_eq!([server.get("/llm/cache").status, server.get("/").status], [401, 401]);
    assert_eq!(Server::start("llama", &["--no-ui"]).get("/").status, 404);
}
