//! The two calls made to a Hugging Face hub: list a repository, and download one file of it.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::Path,
    time::Duration,
};

use indicatif::ProgressBar;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use ureq::{
    Agent, Body,
    config::RedirectAuthHeaders,
    http::Response,
    tls::{RootCerts, TlsConfig},
};

use super::{Hub, is_safe_path, progress_bar};
use crate::error::{Context, Error, ErrorKind, Result, bail, ensure};

/// Attempts in a row that bring no new byte before a download is given up.
const ATTEMPTS: u32 = 4;
const MAX_PAGES: usize = 100;

#[derive(Deserialize)]
pub struct Entry {
    pub path: String,
    #[serde(default)]
    size: u64,
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    /// The SHA-256 of the content.
    oid: String,
}

pub struct Client<'a> {
    agent: Agent,
    hub: &'a Hub,
    repo: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub, repo: &'a str) -> Self {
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
        Self { agent: config.build().into(), hub, repo }
    }

    /// Failures that may pass are of the kind [`ErrorKind::Unavailable`].
    fn get(&self, route: &str, from: u64) -> Result<Response<Body>> {
        let endpoint = self.hub.endpoint.trim_end_matches('/');
        let repo = self.repo;
        let mut request = self.agent.get(format!("{endpoint}/{route}")).header("Accept-Encoding", "identity");
        if let Some(token) = &self.hub.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("Range", format!("bytes={from}-"));
        }
        let response = request.call().map_err(|cause| {
            unavailable(format_args!("cannot reach {endpoint} ({cause}): check the network and HF_ENDPOINT"))
        })?;
        match response.status().as_u16() {
            200 | 206 => Ok(response),
            401 | 403 if self.hub.token.is_some() => {
                bail!("{endpoint} refuses {repo}: check the name and HF_TOKEN, and accept the model's licence there")
            }
            401 | 403 => bail!("{repo} does not exist on {endpoint} or is gated: check the name, or set HF_TOKEN"),
            404 => bail!("{repo} was not found on {endpoint}: check the name"),
            status => Err(unavailable(format_args!("{endpoint} answered {status} for {repo}: try again later"))),
        }
    }

    pub fn list(&self) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        let mut query = String::from("recursive=true");
        for _ in 0..MAX_PAGES {
            let mut response = self.get(&format!("api/models/{}/tree/main?{query}", self.repo), 0)?;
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

    /// Makes `folder` hold the file. It gets its name only once it is whole and its checksum is right.
    pub fn download(&self, entry: &Entry, folder: &Path) -> Result<()> {
        let target = folder.join(&entry.path);
        let disk = |cause| {
            Error::system(format_args!(
                "cannot write {} ({cause}): free some space, or set SEGNO_CACHE",
                target.display()
            ))
        };
        // Without a checksum an old copy cannot be told from the current one, but such files are small.
        if entry.lfs.is_some() && entry.matches(&target).unwrap_or(false) {
            return Ok(());
        }
        fs::create_dir_all(target.parent().unwrap_or(folder)).map_err(disk)?;
        // The name tells the content, so that a download never resumes into a newer version of the file.
        let id = entry.lfs.as_ref().map_or(&entry.oid, |lfs| &lfs.oid);
        let id: String = id.chars().filter(char::is_ascii_hexdigit).take(12).collect();
        let partial = target.with_added_extension(format!("{id}.part"));
        let mut file = File::options().create(true).append(true).open(&partial).map_err(disk)?;

        tracing::info!("downloading {}/{}", self.repo, entry.path);
        let bar = progress_bar(entry.path.clone(), entry.size);
        let mut furthest = 0;
        let mut failures = 0;
        while let Err(error) = self.resume(entry, &mut file, &bar, disk) {
            failures = if bar.position() > furthest { 0 } else { failures + 1 };
            furthest = furthest.max(bar.position());
            if error.kind() != ErrorKind::Unavailable || failures == ATTEMPTS {
                return Err(error);
            }
            std::thread::sleep(self.hub.retry_delay * failures);
        }
        file.sync_all().map_err(disk)?;
        drop(file);
        if !entry.matches(&partial).map_err(disk)? {
            fs::remove_file(&partial).map_err(disk)?;
            bail!("{} arrived damaged (its size or checksum is wrong): run the command again", entry.path);
        }
        fs::rename(&partial, &target).map_err(disk)
    }

    fn resume(
        &self,
        entry: &Entry,
        file: &mut File,
        bar: &ProgressBar,
        disk: impl Fn(io::Error) -> Error,
    ) -> Result<()> {
        let mut have = file.metadata().map_err(&disk)?.len();
        if have >= entry.size {
            return Ok(());
        }
        let response = self.get(&format!("{}/resolve/main/{}", self.repo, percent_encoded(&entry.path)), have)?;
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
        }
        Ok(())
    }
}

impl Entry {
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
