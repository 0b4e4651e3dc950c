//! Settings from `DRIFTGATE_<SECTION>_<KEY>` environment variables.

use toml::de::DeValue;

/// The sections that the environment can set keys of.
const SECTIONS: &[&str] = &["node", "cluster", "http", "serve", "envoy"];

/// Keys whose value is text even when it looks like a number.
const TEXT_KEYS: &[&str] = &["name", "region"];

/// One environment variable that sets a key.
pub(super) struct Variable {
    pub(super) name: String,
    pub(super) section: &'static str,
    pub(super) key: String,
    text: String,
}

impl Variable {
    /// `None` for a variable that is empty or is not a setting.
    pub(super) fn recognise(name: &str, text: &str) -> Option<Self> {
        let lowered = name.strip_prefix("DRIFTGATE_")?.to_ascii_lowercase();
        let (section, key) = lowered.split_once('_')?;
        let section = SECTIONS.iter().find(|known| **known == section)?;
        // Kubernetes injects these for a Service with a name like `driftgate-cluster`.
        let injected = key == "port" || key.starts_with("port_") || key.starts_with("service_");
        let text = text.trim();
        (!injected && !text.is_empty()).then(|| Self {
            name: name.to_owned(),
            section,
            key: key.to_owned(),
            text: text.to_owned(),
        })
    }

    /// The value as TOML would read it, except that text needs no quotes.
    pub(super) fn value(&self) -> DeValue<'_> {
        let is_text = TEXT_KEYS.contains(&&*self.key) || self.key.ends_with("token");
        match DeValue::parse(&self.text) {
            Ok(value) if !is_text => value.into_inner(),
            _ => DeValue::String(self.text.as_str().into()),
        }
    }
}
