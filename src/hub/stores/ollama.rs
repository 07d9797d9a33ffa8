//! Ollama's store: `manifests/HOST/NAMESPACE/MODEL/TAG` lists a model's layers, which are files in `blobs`.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;

use super::{LocalModel, Store, go_template};
use crate::error::{Context, Result};
use crate::hub::repository::files_below;
use crate::hub::{Companion, variable};

const LAYER_PREFIX: &str = "application/vnd.ollama.image.";
/// Where Ollama keeps its models when it runs as a service on Linux, from its own installer and from distributions.
const SERVICE_FOLDERS: [&str; 3] = ["/usr/share/ollama/.ollama/models", "/var/lib/ollama/models", "/var/lib/ollama"];

/// The layers that a Modelfile's other instructions became. They are read when the model is loaded.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Modelfile {
    template: Option<PathBuf>,
    system: Option<PathBuf>,
    parameters: Option<PathBuf>,
    messages: Option<PathBuf>,
}

fn read(layer: &Option<PathBuf>) -> Result<Option<String>> {
    let read = |path| fs::read_to_string(path).context(|| format!("cannot read Ollama's {}", Path::display(path)));
    layer.as_deref().map(read).transpose()
}

fn read_json(layer: &Option<PathBuf>) -> Result<Value> {
    let parse = |text: String| serde_json::from_str(&text).context(|| "a layer of Ollama's is not JSON: pull it again");
    read(layer)?.map_or(Ok(Value::Null), parse)
}

impl Modelfile {
    /// `TEMPLATE`, as Jinja or as the name of a format.
    pub fn template(&self) -> Result<Option<String>> {
        read(&self.template)?.as_deref().map(go_template::translate).transpose()
    }

    pub fn system(&self) -> Result<Option<String>> {
        read(&self.system)
    }

    /// `PARAMETER`s, as the `options` of a request, or null.
    pub fn parameters(&self) -> Result<Value> {
        read_json(&self.parameters)
    }

    /// `MESSAGE`s, as those of a request, or null.
    pub fn messages(&self) -> Result<Value> {
        read_json(&self.messages)
    }
}

#[derive(Deserialize)]
struct Manifest {
    layers: Vec<Layer>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    media_type: String,
    digest: String,
}

pub fn models() -> Vec<LocalModel> {
    let own = dirs::home_dir().map(|home| home.join(".ollama/models"));
    let usual = || own.into_iter().chain(SERVICE_FOLDERS.map(PathBuf::from)).collect();
    let roots: Vec<PathBuf> = variable("OLLAMA_MODELS").map_or_else(usual, |named| vec![named.into()]);
    let mut models = Vec::new();
    for root in roots {
        models.extend(files_below(&root.join("manifests")).iter().filter_map(|manifest| model(&root, manifest)));
    }
    models
}

/// None for one that has no GGUF file on this machine, such as a model in Ollama's cloud.
fn model(root: &Path, manifest: &str) -> Option<LocalModel> {
    let (name, tag) = manifest.rsplit_once('/')?;
    let name = ["registry.ollama.ai/library/", "registry.ollama.ai/"]
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix))
        .unwrap_or(name);
    let Manifest { layers } = serde_json::from_slice(&fs::read(root.join("manifests").join(manifest)).ok()?).ok()?;
    let blobs = |kind: &str| -> Vec<PathBuf> {
        let blob = |layer: &Layer| {
            let digest = layer.digest.strip_prefix("sha256:")?;
            let is_digest = digest.bytes().all(|byte| byte.is_ascii_hexdigit());
            is_digest.then(|| root.join("blobs").join(format!("sha256-{digest}")))
        };
        layers
            .iter()
            .filter(|layer| layer.media_type.strip_prefix(LAYER_PREFIX) == Some(kind))
            .filter_map(blob)
            .collect()
    };
    let modelfile = Modelfile {
        template: blobs("template").pop().or(blobs("prompt").pop()),
        system: blobs("system").pop(),
        parameters: blobs("params").pop(),
        messages: blobs("messages").pop(),
    };
    Some(LocalModel {
        name: format!("{name}:{tag}"),
        aliases: Vec::new(),
        store: Store::Ollama,
        path: blobs("model").pop()?,
        companions: blobs("projector").into_iter().map(|path| (Companion::Projector, path)).collect(),
        adapters: blobs("adapter"),
        modelfile,
    })
}
