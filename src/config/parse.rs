//! From TOML to a `Config`. Every error names the file and line.

use super::{Config, MAX_BYTES, PoolEntry, ProviderEntry, Settings, Spec, TraceEntry, find, kinds, too_long};
use crate::{Budget, Error, Limit, PoolKind, PoolParams, ProviderKind, ProviderParams, Result, Value};
use toml::Spanned;
use toml::de::{DeTable, DeValue};
use umpool_providers::settings::{Codec, Plain, suggest};

const SECTIONS: [&str; 5] = ["version", "providers", "pools", "shared_limits", "budgets"];
const MAX_ENTRIES: usize = 1024;
const NEEDS_TRACE: &str = "needs `trace`, the file to write";
const MAX_NESTING: usize = 8;

/// A key and its value.
#[derive(Clone, Copy)]
struct Item<'a> {
    file: &'a File<'a>,
    key: &'a str,
    offset: usize,
    value: &'a DeValue<'a>,
}

struct File<'a> {
    name: &'a str,
    text: &'a str,
}

impl<'a> File<'a> {
    fn place(&self, offset: usize) -> String {
        format!("{}:{}", self.name, self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1)
    }

    fn items(&'a self, table: &'a DeTable<'a>) -> Vec<Item<'a>> {
        let item = |(key, value): (&'a Spanned<_>, &'a Spanned<_>)| {
            let name: &std::borrow::Cow<'_, str> = key.get_ref();
            Item { file: self, key: name, offset: key.span().start, value: value.get_ref() }
        };
        table.iter().map(item).collect()
    }
}

fn convert(value: &DeValue<'_>) -> Option<Value> {
    Some(match value {
        DeValue::Boolean(flag) => Value::Bool(*flag),
        DeValue::Integer(number) => Value::Integer(i64::from_str_radix(number.as_str(), number.radix()).ok()?),
        DeValue::String(text) => Value::Text(text.to_string()),
        DeValue::Array(items) => Value::List(items.iter().map(|item| convert(item.get_ref())).collect::<Option<_>>()?),
        _ => return None,
    })
}

impl<'a> Item<'a> {
    fn place(self) -> String {
        self.file.place(self.offset)
    }

    fn locate(self, error: Error) -> Error {
        error.context(self.place())
    }

    fn error(self, why: impl std::fmt::Display) -> Error {
        self.locate(Error::input(format!("`{}` {why}", self.key.escape_debug())))
    }

    fn unknown<'k>(self, known: impl IntoIterator<Item = &'k str>) -> Error {
        self.locate(Error::input(format!("unknown key `{}`; {}", self.key.escape_debug(), suggest(self.key, known))))
    }

    fn children(self) -> Result<Vec<Self>> {
        match self.value {
            DeValue::Table(table) if table.len() > MAX_ENTRIES => Err(self.error("has more than 1024 entries")),
            DeValue::Table(table) => Ok(self.file.items(table)),
            _ => Err(self.error("must be a table, such as [pools.main]")),
        }
    }

    fn value(self) -> Result<Value> {
        convert(self.value)
            .ok_or_else(|| self.error("must be a string, a whole number below 2^63, true, false or a list"))
    }

    fn read<T>(self, read: impl FnOnce(&Value) -> Result<T>) -> Result<T> {
        read(&self.value()?).map_err(|error| self.locate(error.context(format_args!("`{}`", self.key.escape_debug()))))
    }

    /// The place among `names` of the one that this value gives.
    fn refers_to<'n>(self, what: &str, names: impl Iterator<Item = &'n str> + Clone) -> Result<usize> {
        find(what, &self.read::<String>(Plain::read)?, names).map_err(|error| self.locate(error))
    }
}

/// The keys of one provider or pool.
struct Section<'a> {
    header: Item<'a>,
    items: Vec<Item<'a>>,
    /// The keys that were asked for by name, whether present or not.
    asked: Vec<&'static str>,
}

impl<'a> Section<'a> {
    fn new(header: Item<'a>) -> Result<Self> {
        if header.key.chars().any(char::is_control) {
            return Err(header.error("has a control character in it"));
        }
        Ok(Self { header, items: header.children()?, asked: Vec::new() })
    }

    fn take(&mut self, key: &'static str) -> Option<Item<'a>> {
        self.asked.push(key);
        self.items.iter().copied().find(|item| item.key == key)
    }

    fn rest(&self) -> impl Iterator<Item = Item<'a>> {
        self.items.iter().copied().filter(|item| !self.asked.contains(&item.key))
    }

    /// The error for a required key that is absent, and probably misspelt.
    fn missing(&self, key: &str, example: &str) -> Error {
        match self.rest().find(|item| suggest(item.key, [key]).starts_with("did")) {
            Some(item) => item.unknown([key]),
            None => self.header.error(format_args!("needs `{key}`, such as {key} = {example:?}")),
        }
    }

    fn custom<P>(&self, (kind, keys): (&'static str, &[&'static str])) -> Result<Spec<P>> {
        let setting = |item: Item<'_>| match keys.iter().find(|key| **key == item.key) {
            Some(key) => Ok((*key, item.value()?)),
            None => Err(item.unknown(keys.iter().chain(&self.asked).copied())),
        };
        Ok(Spec::Custom(kind, self.rest().map(setting).collect::<Result<Settings>>()?))
    }

    fn built_in<P: Builder>(&self, mut params: P) -> Result<Spec<P>> {
        for item in self.rest() {
            if !P::KEYS.contains(&item.key) {
                return Err(item.unknown(params.settings().iter().map(|setting| setting.0).chain(self.asked.clone())));
            }
            params = params.set(item.key, &item.value()?).map_err(|error| item.locate(error))?;
        }
        let culprit = |error: &Error| self.items.iter().copied().find(|item| Some(item.key) == error.key());
        params.validate().map_err(|error| culprit(&error).unwrap_or(self.header).locate(error))?;
        Ok(Spec::BuiltIn(params))
    }
}

/// What `ProviderParams` and `PoolParams` have in common.
pub(super) trait Builder: Sized {
    const KEYS: &[&str];
    fn kind_name(&self) -> &'static str;
    fn set(self, key: &str, value: &Value) -> Result<Self>;
    fn settings(&self) -> Vec<(&'static str, Value)>;
    fn validate(&self) -> Result<()>;
}

macro_rules! builders {
    ($($params:ty),+) => {$(
        impl Builder for $params {
            const KEYS: &[&str] = Self::KEYS;
            fn kind_name(&self) -> &'static str {
                self.kind().name()
            }
            fn set(self, key: &str, value: &Value) -> Result<Self> {
                self.set(key, value)
            }
            fn settings(&self) -> Vec<(&'static str, Value)> {
                self.settings()
            }
            fn validate(&self) -> Result<()> {
                self.validate()
            }
        }
    )+};
}
builders!(ProviderParams, PoolParams);

fn provider(header: Item<'_>, pools: &[Item<'_>]) -> Result<ProviderEntry> {
    let mut section = Section::new(header)?;
    let kind = section.take("kind").ok_or_else(|| section.missing("kind", "os"))?;
    let (spec, pool) = match kinds::PROVIDERS.keys(&kind.read::<String>(Plain::read)?) {
        Some(custom) => (section.custom(custom)?, None),
        None => {
            let kind = kind.read(Plain::read)?;
            let pool = section.take("pool").map(|item| match kind {
                ProviderKind::Fixed => item.refers_to("pool", pools.iter().map(|pool| pool.key)),
                _ => Err(item.error("is only for kind fixed")),
            });
            (section.built_in(ProviderParams::new(kind))?, pool.transpose()?)
        }
    };
    Ok(ProviderEntry { name: header.key.into(), place: header.place(), spec, pool })
}

fn trace(section: &mut Section<'_>) -> Result<Option<TraceEntry>> {
    let (path, events) = (section.take("trace"), section.take("flight_recorder"));
    // A registered kind that does not record may have a key of this name for itself.
    let sites = path.and_then(|_| section.take("call_sites"));
    let flight_recorder = events.map_or(Ok(0), |item| item.read(Plain::read))?;
    let call_sites = sites.map_or(Ok(false), |item| item.read(Plain::read))?;
    match (path, events) {
        (_, Some(item)) if flight_recorder > 100_000_000 => Err(item.error("must be at most 100000000 events")),
        (None, Some(item)) => Err(item.error(NEEDS_TRACE)),
        (None, None) => Ok(None),
        (Some(item), _) => match item.read::<String>(Plain::read)? {
            path if path.is_empty() => Err(item.error("must name a file")),
            path => Ok(Some(TraceEntry { path, flight_recorder, call_sites })),
        },
    }
}

fn provider_of(section: &mut Section<'_>, config: &Config) -> Result<usize> {
    match (section.take("provider"), &config.providers[..]) {
        (Some(item), all) => item.refers_to("provider", all.iter().map(|provider| provider.name.as_str())),
        (None, [_]) => Ok(0),
        (None, [first, ..]) => Err(section.missing("provider", &first.name)),
        (None, []) => Err(section.header.error("needs a provider; add [providers.ram] with kind = \"os\"")),
    }
}

/// `links` holds each pool's provider.
fn pool(header: Item<'_>, config: &Config, links: &[usize]) -> Result<PoolEntry> {
    let mut section = Section::new(header)?;
    let (kind, shared) = (section.take("kind"), section.take("shared_limit"));
    let trace = trace(&mut section)?;
    let provider = provider_of(&mut section, config)?;
    let outwards =
        std::iter::successors(Some(&config.providers[provider]), |inner| Some(&config.providers[links[inner.pool?]]));
    let outermost = outwards.take(MAX_NESTING).find(|provider| provider.pool.is_none());
    let outermost = outermost.ok_or_else(|| header.error("is nested in a circle of pools, or more than 8 deep"))?;
    let custom =
        kind.map(|kind| kind.read::<String>(Plain::read)).transpose()?.and_then(|name| kinds::POOLS.keys(&name));
    if let Some(item) = custom.is_none().then(|| section.take("call_sites")).flatten().filter(|_| trace.is_none()) {
        return Err(item.error(NEEDS_TRACE));
    }
    // A registered kind may have a key of that name for itself.
    let budget = custom.is_none().then(|| section.take("budget")).flatten();
    let budget = budget.map(|item| item.refers_to("budget", config.budgets.iter().map(|(name, _)| name.as_str())));
    let spec = match (custom, kind, &outermost.spec) {
        (Some(custom), ..) => section.custom(custom)?,
        (None, Some(kind), _) => section.built_in(PoolParams::new(kind.read(Plain::read)?))?,
        (None, None, Spec::BuiltIn(base)) => {
            section.built_in(PoolParams::new(PoolKind::default_for(base.memory_kind())))?
        }
        (None, None, Spec::Custom(..)) => return Err(section.missing("kind", "jemalloc")),
    };
    let shared_limit = shared.map(|item| match &spec {
        Spec::BuiltIn(params) if params.kind() == PoolKind::Disjoint => {
            item.refers_to("shared limit", config.shared_limits.iter().map(|(name, _)| name.as_str()))
        }
        _ => Err(item.error("is only for kind disjoint")),
    });
    Ok(PoolEntry {
        name: header.key.into(),
        place: header.place(),
        spec,
        provider,
        shared_limit: shared_limit.transpose()?,
        budget: budget.transpose()?,
        trace,
    })
}

pub(super) fn parse(name: &str, text: &str) -> Result<Config> {
    if text.len() > MAX_BYTES {
        return Err(too_long(name));
    }
    let file = File { name, text };
    let root = DeTable::parse(text).map_err(|error| {
        let (start, why) = (error.span().map_or(0, |span| span.start), error.message());
        let near: String = text.get(start..).unwrap_or_default().chars().take_while(|&c| c != '\n').take(24).collect();
        Error::input(format!("{}: not valid TOML near {near:?}: {why}", file.place(start)))
    })?;
    let top = file.items(root.get_ref());
    let named = |key: &str| top.iter().copied().find(|item| item.key == key);
    let entries = |key: &str| named(key).map_or(Ok(Vec::new()), Item::children);
    if let Some(version) = named("version")
        && version.value()? != Value::Integer(1)
    {
        return Err(version.error("must be 1: this umpool reads no other format"));
    }
    if let Some(item) = top.iter().find(|item| !SECTIONS.contains(&item.key)) {
        return Err(item.unknown(SECTIONS));
    }
    let shared_limit = |item: Item<'_>| Ok((item.key.to_string(), item.read(Value::to_size)?));
    let limit = |value: &Value| Limit::read(value).and_then(|limit| Budget::new(limit).validate().map(|()| limit));
    let budget = |item: Item<'_>| Ok((item.key.to_string(), item.read(limit)?));
    let pools = entries("pools")?;
    let mut config = Config {
        shared_limits: entries("shared_limits")?.into_iter().map(shared_limit).collect::<Result<_>>()?,
        budgets: entries("budgets")?.into_iter().map(budget).collect::<Result<_>>()?,
        providers: entries("providers")?.into_iter().map(|item| provider(item, &pools)).collect::<Result<_>>()?,
        pools: Vec::new(),
    };
    let provider_of = |&item: &Item<'_>| provider_of(&mut Section::new(item)?, &config);
    let links = pools.iter().map(provider_of).collect::<Result<Vec<_>>>()?;
    config.pools = pools.iter().map(|&item| pool(item, &config, &links)).collect::<Result<_>>()?;
    if config.pools.is_empty() {
        return Err(Error::input(format!("{name}: no pool is declared; add a table such as [pools.main]")));
    }
    Ok(config)
}
