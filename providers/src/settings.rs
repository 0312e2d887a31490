//! Settings by name. One declaration gives a builder method, a config key and a line in `umpool check`,
//! so the three cannot drift apart.

use crate::{Error, Result, bytes, parse_size};
use std::fmt;

/// The value of one setting, as a config file holds it.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Value {
    /// `true` or `false`.
    Bool(bool),
    /// A whole number.
    Integer(i64),
    /// A string.
    Text(String),
    /// An array.
    List(Vec<Value>),
}

impl Value {
    /// Reads a size: a number of bytes, or a string such as `"64MiB"`.
    pub fn to_size(&self) -> Result<usize> {
        match self {
            Self::Text(text) => parse_size(text),
            Self::Integer(bytes) if *bytes >= 0 => Ok(*bytes as usize),
            _ => Err(self.is_not("a size, such as 4096 or \"64KiB\"")),
        }
    }

    fn is_not(&self, expected: &str) -> Error {
        Error::input(format!("{self} is not {expected}"))
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(flag) => flag.fmt(f),
            Self::Integer(number) => number.fmt(f),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::List(items) => write!(f, "[{}]", items.iter().map(Value::to_string).collect::<Vec<_>>().join(", ")),
        }
    }
}

/// How a setting of type `T` is read and shown.
pub trait Codec<T> {
    /// Reads a value.
    fn read(value: &Value) -> Result<T>;
    /// Shows a value so that it reads back unchanged.
    fn show(setting: &T) -> Value;
}

/// Flags, counts, lists and text, as they are.
pub struct Plain;
/// Byte counts, with units.
pub struct Size;

impl Codec<usize> for Size {
    fn read(value: &Value) -> Result<usize> {
        value.to_size()
    }
    fn show(size: &usize) -> Value {
        Value::Text(bytes::exact(*size))
    }
}

impl Codec<bool> for Plain {
    fn read(value: &Value) -> Result<bool> {
        match value {
            Value::Bool(flag) => Ok(*flag),
            _ => Err(value.is_not("true or false")),
        }
    }
    fn show(flag: &bool) -> Value {
        Value::Bool(*flag)
    }
}

/// `None` leaves the choice to whoever opens the pool.
impl Codec<Option<bool>> for Plain {
    fn read(value: &Value) -> Result<Option<bool>> {
        match value {
            Value::Bool(flag) => Ok(Some(*flag)),
            Value::Text(text) if text.trim().eq_ignore_ascii_case("auto") => Ok(None),
            _ => Err(value.is_not("true, false or \"auto\"")),
        }
    }
    fn show(flag: &Option<bool>) -> Value {
        flag.map_or_else(|| Value::Text("auto".into()), Value::Bool)
    }
}

impl Codec<u32> for Plain {
    fn read(value: &Value) -> Result<u32> {
        match value {
            Value::Integer(number) if u32::try_from(*number).is_ok() => Ok(*number as u32),
            _ => Err(value.is_not("a whole number from 0 to 4294967295")),
        }
    }
    fn show(number: &u32) -> Value {
        Value::Integer((*number).into())
    }
}

impl Codec<String> for Plain {
    fn read(value: &Value) -> Result<String> {
        match value {
            Value::Text(text) => Ok(text.clone()),
            _ => Err(value.is_not("a string")),
        }
    }
    fn show(text: &String) -> Value {
        Value::Text(text.clone())
    }
}

impl Codec<Vec<u32>> for Plain {
    fn read(value: &Value) -> Result<Vec<u32>> {
        match value {
            Value::List(items) => items.iter().map(Self::read).collect(),
            one => Ok(vec![Self::read(one)?]),
        }
    }
    fn show(items: &Vec<u32>) -> Value {
        Value::List(items.iter().map(Self::show).collect())
    }
}

/// Says which of `known` was probably meant by `word`, or lists them all.
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    let word: String = word.chars().take(64).collect::<String>().to_lowercase();
    let scored = known.iter().map(|name| (strsim::jaro_winkler(&word, &name.to_lowercase()), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((score, name)) if score > 0.8 => format!("did you mean `{name}`?"),
        Some(_) => format!("the choices are {}", known.join(", ")),
        None => "there are none".into(),
    }
}

/// Declares an enum whose variants have config spellings.
#[doc(hidden)]
#[macro_export]
macro_rules! choices {
    ($(#[$doc:meta])* pub enum $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
        #[non_exhaustive]
        pub enum $name { $($(#[$variant_doc])* #[serde(rename = $text)] $variant,)+ }

        impl $name {
            /// Every choice.
            pub const ALL: &'static [Self] = &[$(Self::$variant),+];

            /// The spelling in config files.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)+ }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;
            fn from_str(text: &str) -> $crate::Result<Self> {
                Self::ALL.iter().copied().find(|choice| choice.name().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
                    let hint = $crate::settings::suggest(text, [$($text),+]);
                    $crate::Error::input(format!("{text:?} is not known; {hint}"))
                })
            }
        }

        impl $crate::settings::Codec<$name> for $crate::settings::Plain {
            fn read(value: &$crate::Value) -> $crate::Result<$name> {
                <Self as $crate::settings::Codec<String>>::read(value)?.parse()
            }
            fn show(choice: &$name) -> $crate::Value {
                $crate::Value::Text(choice.name().into())
            }
        }
    };
}

/// Declares a builder's settings: each one's type, codec, default, and the kinds it applies to.
/// The builder must have the fields `kind` and `values`.
#[doc(hidden)]
#[macro_export]
macro_rules! settings {
    ($builder:ident($kind:ident) { $($(#[$doc:meta])* $key:ident: $ty:ty as $codec:ident = $default:expr, for $($applies:ident)|+;)+ }) => {
        /// The settings, with defaults in place.
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct Values {
            $(pub(crate) $key: $ty,)+
            given: std::collections::BTreeSet<&'static str>,
        }

        impl Default for Values {
            fn default() -> Self {
                Self { $($key: $default,)+ given: Default::default() }
            }
        }

        impl $builder {
            #[doc(hidden)]
            pub const KEYS: &[&str] = &[$(stringify!($key)),+];

            $(
                $(#[$doc])*
                #[must_use]
                pub fn $key(mut self, $key: $ty) -> Self {
                    self.values.$key = $key;
                    self.values.given.insert(stringify!($key));
                    self
                }
            )+

            /// Changes a setting by its config key.
            pub fn set(self, key: &str, value: &$crate::Value) -> $crate::Result<Self> {
                let changed = match key {
                    $(stringify!($key) => self.$key(
                        <$codec as $crate::settings::Codec<$ty>>::read(value)
                            .map_err(|error| error.context(concat!("`", stringify!($key), "`")))?,
                    ),)+
                    _ => {
                        let hint = $crate::settings::suggest(key, self.settings().iter().map(|setting| setting.0));
                        return Err($crate::Error::input(format!("unknown key `{}`; {hint}", key.escape_debug())));
                    }
                };
                changed.check_keys()?;
                Ok(changed)
            }

            /// Every setting that applies to this kind, by config key, defaults included.
            pub fn settings(&self) -> Vec<(&'static str, $crate::Value)> {
                let mut all = Vec::new();
                $(if matches!(self.kind, $($kind::$applies)|+) {
                    all.push((stringify!($key), <$codec as $crate::settings::Codec<$ty>>::show(&self.values.$key)));
                })+
                all
            }

            fn check_keys(&self) -> $crate::Result<()> {
                $(if self.values.given.contains(stringify!($key)) && !matches!(self.kind, $($kind::$applies)|+) {
                    let kinds = [$($kind::$applies.name()),+].join(" and ");
                    let why = format!("does not apply to kind {}; it is for {kinds}", self.kind);
                    return Err($crate::Error::setting(stringify!($key), why));
                })+
                Ok(())
            }
        }
    };
}
