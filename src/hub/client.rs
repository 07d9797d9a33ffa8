//! What is asked of a Hugging Face hub: a repository's latest revision, and one file of it.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::Path,
    time::{Duration, Instant},
};

use indicatif::ProgressBar;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use ureq::{
    Agent, Body,
    config::RedirectAuthHeaders,
    http::{HeaderMap, Response},
    tls::{RootCerts, TlsConfig},
};

use super::{Hub, Watch, is_safe_path, progress_bar};
use crate::error::{Context, Error, ErrorKind, Result, bail, ensure};

/// Attempts in a row that bring no new byte before a download is given up.
const ATTEMPTS: u32 = 4;
const MAX_PAGES: usize = 100;
/// How often in a row a request is made again after a 429, and the longest wait for that. The hub's windows are five
/// minutes long.
const MOST_WAITS: u32 = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(600);
/// How often a wait looks whether it is to go on.
const WAIT_STEP: Duration = Duration::from_millis(250);

/// The files of the main branch.
pub struct Revision {
    /// 40 hex digits. For a mirror that tells none, a hash of the list.
    pub commit: String,
    /// What stands for it in an address.
    reference: String,
    pub entries: Vec<Entry>,
}

fn is_hex(text: &str, lengths: &[usize]) -> bool {
    lengths.contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Revision {
    pub fn paths(&self) -> Vec<&str> {
        self.entries.iter().map(|entry| entry.path.as_str()).collect()
    }

    pub fn entry(&self, path: &str) -> Result<&Entry> {
        let entry = self.entries.iter().find(|entry| entry.path == path);
        entry.context(|| format!("the repository lacks {path}: use another one or another quant"))
    }

    /// It tells the content, so that a download never resumes into a newer version of the file.
    pub fn blob_name(&self, entry: &Entry) -> String {
        let ids = entry.lfs.iter().map(|lfs| &lfs.oid).chain([&entry.oid]);
        let told = ids.into_iter().find(|id| is_hex(id, &[40, 64])).cloned();
        told.unwrap_or_else(|| hex(&Sha256::digest([&self.commit, "/", &entry.path].concat())))
    }
}

#[derive(Debug, Deserialize)]
pub struct Entry {
    pub path: String,
    #[serde(default)]
    pub size: u64,
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Debug, Deserialize)]
struct Lfs {
    /// The SHA-256 of the content.
    oid: String,
}

pub struct Client<'a> {
    agent: Agent,
    hub: &'a Hub,
    repo: &'a str,
    watch: Watch<'a>,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, repo: &'a str, watch: Watch<'a>) -> Self {
        let mut config = Agent::config_builder()
            .user_agent(concat!("segno/", env!("CARGO_PKG_VERSION")))
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .http_status_as_error(false)
            // Large files redirect to a CDN, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_per_read(Some(Duration::from_secs(60)));
        if ["http://127.0.0.1", "http://localhost"].iter().any(|local| hub.endpoint.starts_with(local)) {
            config = config.proxy(None);
        }
        Self { agent: config.build().into(), hub, repo, watch }
    }

    fn call(&self, route: &str, range: Option<&str>) -> Result<Response<Body>> {
        let endpoint = self.hub.endpoint.trim_end_matches('/');
        let mut request = self.agent.get(format!("{endpoint}/{route}")).header("Accept-Encoding", "identity");
        if let Some(token) = &self.hub.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        // Even from the first byte: the hub refuses very large files without a range.
        if let Some(range) = range {
            request = request.header("Range", format!("bytes={range}"));
        }
        request.call().map_err(|cause| {
            unavailable(format_args!("cannot reach {endpoint} ({cause}): check the network and HF_ENDPOINT"))
        })
    }

    /// Waits out a 429, for as long as `goes_on`. Failures that may pass are of the kind [`ErrorKind::Unavailable`].
    fn get(&self, route: &str, range: Option<&str>, goes_on: impl Fn() -> Result<()>) -> Result<Response<Body>> {
        let endpoint = self.hub.endpoint.trim_end_matches('/');
        let repo = self.repo;
        let mut response = self.call(route, range)?;
        for attempt in 0..MOST_WAITS {
            let wait = || told_wait(response.headers()).unwrap_or(self.hub.retry_delay * (2 << attempt));
            let Some(wait) = (response.status() == 429).then(wait).filter(|wait| *wait <= LONGEST_WAIT) else { break };
            tracing::warn!("{endpoint} limits the rate of requests: waiting {} s", wait.as_secs());
            let start = Instant::now();
            while let Some(left) = wait.checked_sub(start.elapsed()) {
                goes_on()?;
                std::thread::sleep(left.min(WAIT_STEP));
            }
            response = self.call(route, range)?;
        }
        match response.status().as_u16() {
            200 | 206 => Ok(response),
            401 | 403 if self.hub.token.is_some() => {
                bail!("{endpoint} refuses {repo}: check the name and HF_TOKEN, and accept the model's licence there")
            }
            401 | 403 => bail!("{repo} does not exist on {endpoint} or is gated: check the name, or set HF_TOKEN"),
            404 => bail!("{repo} was not found on {endpoint}: check the name"),
            429 => Err(unavailable(format_args!("{endpoint} limits the rate of requests: try later, or set HF_TOKEN"))),
            status => Err(unavailable(format_args!("{endpoint} answered {status} for {repo}: try again later"))),
        }
    }

    pub fn list(&self) -> Result<Revision> {
        let told = match self.get(&format!("api/models/{}/revision/main", self.repo), None, || Ok(())) {
            Ok(mut response) => response.body_mut().read_to_vec().map_err(unavailable)?,
            Err(error) if error.kind() == ErrorKind::Unavailable => return Err(error),
            // A mirror may lack this route. Any other cause stops the listing too.
            Err(_) => Vec::new(),
        };
        let told: serde_json::Value = serde_json::from_slice(&told).unwrap_or_default();
        let commit = told["sha"].as_str().filter(|commit| is_hex(commit, &[40]));
        let mut reference = commit.unwrap_or("main");
        let entries = match self.entries(reference) {
            // A mirror may name the commit, and yet list only the branch.
            Err(error) if commit.is_some() && error.kind() != ErrorKind::Unavailable => {
                reference = "main";
                self.entries(reference)?
            }
            listed => listed?,
        };
        let hashed = || hex(&Sha256::digest(format!("{entries:?}"))[..20]);
        Ok(Revision { commit: commit.map_or_else(hashed, String::from), reference: reference.into(), entries })
    }

    fn entries(&self, reference: &str) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut query = String::from("recursive=true");
        for _ in 0..MAX_PAGES {
            let mut response =
                self.get(&format!("api/models/{}/tree/{reference}?{query}", self.repo), None, || Ok(()))?;
            let page = response.body_mut().read_to_vec().map_err(unavailable)?;
            let page: Vec<Entry> = serde_json::from_slice(&page)
                .context(|| format!("{} sent no list of files (check HF_ENDPOINT)", self.hub.endpoint))?;
            entries.extend(page.into_iter().filter(|entry| entry.kind == "file" && is_safe_path(&entry.path)));
            // Only the cursor is taken from the link, so the token stays with the endpoint.
            let links = response.headers().get("link").and_then(|link| link.to_str().ok()).unwrap_or_default();
            let next = links.split(',').find(|link| link.contains("rel=\"next\""));
            match next.and_then(|link| link.split_once('?')?.1.split_once('>')) {
                Some((cursor, _)) => query = cursor.into(),
                None => return Ok(entries),
            }
        }
        bail!("{} lists more than {MAX_PAGES} pages of files: download the model yourself and use -m", self.repo)
    }

    fn route(&self, revision: &Revision, entry: &Entry) -> String {
        format!("{}/resolve/{}/{}", self.repo, revision.reference, percent_encoded(&entry.path))
    }

    /// A file's first bytes.
    pub fn beginning(&self, revision: &Revision, entry: &Entry, bytes: u64) -> Result<Vec<u8>> {
        let response = self.get(&self.route(revision, entry), Some(&format!("0-{}", bytes - 1)), || Ok(()))?;
        let mut beginning = Vec::new();
        response.into_body().into_reader().take(bytes).read_to_end(&mut beginning).map_err(unavailable)?;
        Ok(beginning)
    }

    /// Fills `partial`, and gives it the name `target` only once it is whole and its checksum is right.
    pub fn download(&self, revision: &Revision, entry: &Entry, partial: &Path, target: &Path) -> Result<()> {
        let disk = |cause| {
            let path = partial.display();
            Error::system(format_args!("cannot write {path} ({cause}): free some space, or set HF_HUB_CACHE"))
        };
        let route = self.route(revision, entry);
        let mut file = File::options().create(true).append(true).open(partial).map_err(disk)?;

        tracing::info!("downloading {}/{}", self.repo, entry.path);
        let bar = progress_bar(entry.path.clone(), entry.size);
        let mut furthest = 0;
        let mut failures = 0;
        while let Err(error) = self.resume(&route, entry, &mut file, &bar, disk) {
            failures = if bar.position() > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(bar.position());
            if error.kind() != ErrorKind::Unavailable || failures == ATTEMPTS {
                return Err(error);
            }
            std::thread::sleep(self.hub.retry_delay * failures);
        }
        file.sync_all().map_err(disk)?;
        drop(file);
        if !entry.matches(partial).map_err(disk)? {
            fs::remove_file(partial).map_err(disk)?;
            bail!("{} arrived damaged (its size or checksum is wrong): run the command again", entry.path);
        }
        fs::rename(partial, target).map_err(disk)
    }

    fn resume(
        &self,
        route: &str,
        entry: &Entry,
        file: &mut File,
        bar: &ProgressBar,
        disk: impl Fn(io::Error) -> Error,
    ) -> Result<()> {
        let mut have = file.metadata().map_err(&disk)?.len();
        if have >= entry.size {
            return Ok(());
        }
        let report = |done: u64| {
            ensure!((self.watch)(&entry.path, done, entry.size), "the download of {} was stopped", entry.path);
            Ok(())
        };
        let response = self.get(route, Some(&format!("{have}-")), || report(have))?;
        if response.status() == 206 {
            let range = response.headers().get("content-range").and_then(|range| range.to_str().ok());
            let continues = range.is_some_and(|range| range.starts_with(&format!("bytes {have}-")));
            ensure!(continues, "{} sent the wrong range of {}: try another HF_ENDPOINT", self.hub.endpoint, entry.path);
        } else {
            file.set_len(0).map_err(&disk)?;
            have = 0;
        }
        bar.set_position(have);
        bar.reset_eta();
        let mut body = response.into_body().into_reader().take(entry.size - have);
        let mut buffer = vec![0; 1 << 18];
        while bar.position() < entry.size {
            let count = body.read(&mut buffer).ok().filter(|&count| count > 0).ok_or_else(|| {
                unavailable(format_args!("the download of {} broke off: run the command again to resume", entry.path))
            })?;
            file.write_all(&buffer[..count]).map_err(&disk)?;
            bar.inc(count as u64);
            report(bar.position())?;
        }
        Ok(())
    }
}

/// What `Retry-After` says, in seconds or as a date, or else the longest `t` in `RateLimit: "api";r=0;t=55`.
pub fn told_wait(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| headers.get(name)?.to_str().ok();
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |text: &str| {
        let date = chrono::DateTime::parse_from_rfc2822(text).ok()?;
        Some((date.to_utc() - chrono::Utc::now()).to_std().unwrap_or_default())
    };
    let reset = |text: &str| text.split([';', ',']).filter_map(|part| seconds(part.trim().strip_prefix("t=")?)).max();
    header("retry-after").and_then(|text| seconds(text).or_else(|| until(text))).or_else(|| reset(header("ratelimit")?))
}

impl Entry {
    pub fn has_size_of(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|file| file.is_file() && file.len() == self.size)
    }

    /// False where the hub tells no checksum.
    pub fn has_checksum_of(&self, path: &Path) -> bool {
        self.lfs.as_ref().is_some_and(|lfs| is_hex(&lfs.oid, &[64])) && self.matches(path).unwrap_or(false)
    }

    fn matches(&self, path: &Path) -> io::Result<bool> {
        let mut file = File::open(path)?;
        let sized = file.metadata()?.len() == self.size;
        let Some(lfs) = self.lfs.as_ref().filter(|_| sized) else { return Ok(sized) };
        // The hub hides a gated file's checksum behind asterisks.
        if lfs.oid.contains('*') {
            return Ok(true);
        }
        let mut hasher = Sha256::new();
        let mut buffer = vec![0; 1 << 20];
        while let count @ 1.. = file.read(&mut buffer)? {
            hasher.update(&buffer[..count]);
        }
        Ok(hex(&hasher.finalize()) == lfs.oid)
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn unavailable(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

pub fn percent_encoded(path: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte);
    path.bytes().map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}
