//! Finds what is to draft for a model: a file that the user has named, or else the model's own head.

use std::path::Path;

use crate::engine::{DraftOptions, DraftSource, MTP, SIMPLE, Source, check_vocabularies};
use crate::error::{Result, ensure};
use crate::gguf::Gguf;
use crate::models::Model;
use crate::models::heads::{self, Head};
use crate::text::Tokenizer;

pub enum Draft {
    Model(Gguf, Box<Model>),
    /// Without a file of its own, it is in the model's.
    Head(Option<Gguf>, Box<Head>),
}

impl Draft {
    pub fn source<'a>(&'a self, target: &'a Gguf) -> DraftSource<'a> {
        match self {
            Self::Model(gguf, model) => DraftSource::Model(Source { gguf, model }),
            Self::Head(gguf, head) => DraftSource::Head(gguf.as_ref().unwrap_or(target), head),
        }
    }
}

pub struct DraftSearch<'a> {
    pub options: &'a DraftOptions,
    pub target: &'a Model,
    pub tokenizer: &'a Tokenizer,
}

impl DraftSearch<'_> {
    /// What a file has, as `-md` names it.
    pub fn named(&self, path: &Path) -> Result<Draft> {
        let open = || {
            let gguf = Gguf::open(path)?;
            if heads::is_head(&gguf) || self.options.named_model().is_some_and(|kind| kind != SIMPLE) {
                return self.head(gguf);
            }
            let model = Model::new(&gguf)?;
            check_vocabularies(self.tokenizer, &Tokenizer::from_gguf(&gguf)?)?;
            Ok(Draft::Model(gguf, Box::new(model)))
        };
        open().map_err(|error| error.during(format_args!("cannot use the draft model {}", path.display())))
    }

    /// The head that has come with a model, in its file or beside it.
    pub fn own(&self, beside: Option<&Path>, gguf: &Gguf) -> Result<Option<Draft>> {
        if !self.options.allows(MTP) || self.target.is_encoder {
            return Ok(None);
        }
        let has_head = heads::has_mtp(gguf) || beside.is_some();
        if has_head && heads::has_streams(self.target) && self.options.named_model().is_none() {
            tracing::info!("the MTP layers of {} are not supported, and are left", self.target.architecture);
            return Ok(None);
        }
        if heads::has_mtp(gguf) {
            let head =
                Head::new(gguf, self.target).map_err(|error| error.during("cannot use the model's MTP layers"))?;
            return Ok(Some(Draft::Head(None, Box::new(head))));
        }
        ensure!(
            beside.is_some() || self.options.named_model().is_none(),
            "--spec-type draft-mtp needs a head, and the model has none: give one with -md FILE"
        );
        let open = |path: &Path| {
            let found = Gguf::open(path).and_then(|gguf| self.head(gguf));
            found.map_err(|error| error.during(format_args!("cannot use {}", path.display())))
        };
        beside.map(open).transpose()
    }

    fn head(&self, gguf: Gguf) -> Result<Draft> {
        let head = Head::new(&gguf, self.target)?;
        let own = head.traits.name;
        let asked = self.options.named_model().unwrap_or(own);
        // A DFlash2 head is also a DFlash head.
        ensure!(own.starts_with(asked), "it is a {own} head, and --spec-type says {asked}");
        check_vocabularies(self.tokenizer, &Tokenizer::from_gguf(&gguf)?)?;
        Ok(Draft::Head(Some(gguf), Box::new(head)))
    }
}
