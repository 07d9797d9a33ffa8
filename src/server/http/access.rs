//! Who may call: API keys, and the checks that keep web pages out.

use std::net::IpAddr;

use hyper::header::{self, HeaderMap, HeaderValue};
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

use crate::error::{Context, Result};

pub struct Access {
    /// Hashed, so that comparing takes the same time for any length.
    keys: Vec<[u8; 32]>,
    /// Absent if any is allowed.
    origins: Option<Vec<String>>,
    methods: HeaderValue,
    headers: HeaderValue,
    credentials: bool,
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

/// The name in `name:port`.
fn host_name(authority: &str) -> &str {
    match authority.strip_prefix('[') {
        Some(bracketed) => bracketed.split(']').next(),
        None => authority.split(':').next(),
    }
    .unwrap_or_default()
}

fn authority(origin: &str) -> &str {
    origin.split_once("://").map_or("", |(_, authority)| authority)
}

impl Access {
    /// `origins` is `*`, `localhost` for none but the server's own, or a list.
    pub fn new(keys: &[String], origins: &str, methods: &str, headers: &str, credentials: bool) -> Result<Self> {
        let listed = origins.split(',').map(|origin| origin.trim().trim_end_matches('/').to_owned());
        Ok(Self {
            keys: keys.iter().map(|key| Sha256::digest(key).into()).collect(),
            origins: (origins.trim() != "*").then(|| listed.filter(|origin| origin != "localhost").collect()),
            methods: methods.parse().context(|| "--cors-methods")?,
            headers: headers.parse().context(|| "--cors-headers")?,
            credentials,
        })
    }

    pub fn has_keys(&self) -> bool {
        !self.keys.is_empty()
    }

    pub(in crate::server) fn has_valid_key(&self, request: &HeaderMap) -> bool {
        let mut valid = Choice::from(u8::from(self.keys.is_empty()));
        for offered in ["authorization", "x-api-key"].into_iter().filter_map(|name| request.get(name)) {
            let offered = match offered.as_bytes().split_at_checked(7) {
                Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => key,
                _ => offered.as_bytes(),
            };
            let offered: [u8; 32] = Sha256::digest(offered.trim_ascii()).into();
            for key in self.keys.iter() {
                valid |= key.ct_eq(&offered);
            }
        }
        valid.into()
    }

    /// Browsers send some requests without asking first, so CORS headers alone keep no page out. `is_local` tells
    /// whether the connection came to a loopback address, where a foreign Host means that a page has rebound its name.
    pub(in crate::server) fn allows_origin(&self, request: &HeaderMap, is_local: bool) -> bool {
        let Some(origins) = &self.origins else { return true };
        let host = text(request, "host").unwrap_or("localhost");
        let is_named = |name: &str| host_name(host).eq_ignore_ascii_case(name);
        let is_loopback = host_name(host).parse().is_ok_and(|ip: IpAddr| ip.is_loopback() || ip.is_unspecified());
        let is_known = is_named("localhost") || origins.iter().any(|origin| is_named(host_name(authority(origin))));
        if is_local && !is_loopback && !is_known {
            return false;
        }
        match text(request, "origin") {
            Some(origin) => authority(origin).eq_ignore_ascii_case(host) || origins.iter().any(|known| known == origin),
            None => !matches!(text(request, "sec-fetch-site"), Some("cross-site" | "same-site")),
        }
    }

    /// Whether a browser has sent it for a page that is not the server's own, whatever origins are allowed. A page
    /// that seems to be, under a name that the server does not know, may have had that name rebound.
    pub(in crate::server) fn is_from_another_site(&self, request: &HeaderMap) -> bool {
        let Some(origin) = text(request, "origin") else {
            return matches!(text(request, "sec-fetch-site"), Some("cross-site" | "same-site"));
        };
        let host = text(request, "host").unwrap_or_default();
        let name = host_name(host);
        let is_listed = self.origins.iter().flatten().any(|known| known == origin);
        let is_known = is_listed || name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok();
        !(is_known && authority(origin).eq_ignore_ascii_case(host))
    }

    pub(in crate::server) fn add_cors_headers(
        &self,
        request: &HeaderMap,
        is_preflight: bool,
        response: &mut HeaderMap,
    ) {
        let origin = request.get(header::ORIGIN);
        let allowed = match &self.origins {
            None if !self.credentials => Some(HeaderValue::from_static("*")),
            None => origin.cloned(),
            Some(origins) => origin.filter(|origin| origins.iter().any(|known| known == *origin)).cloned(),
        };
        response.insert(header::VARY, HeaderValue::from_static("Origin"));
        response.extend(allowed.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
        if origin.is_some() && self.credentials {
            response.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        }
        if is_preflight {
            response.insert(header::ACCESS_CONTROL_ALLOW_METHODS, self.methods.clone());
            response.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, self.headers.clone());
        }
    }
}
