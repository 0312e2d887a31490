//! The limit on bytes held.

use std::str::FromStr;
use umpool_providers::settings::{Codec, Size};
use umpool_providers::{Error, ProviderInfo, Result, Value, parse_size};

/// No address space has room for more, and sums of a few such numbers cannot wrap.
pub(crate) const MAX_SIZE: usize = 1 << 47;

/// How many bytes a pool may hold. It parses from a size, a share such as `90%`, or `none`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Limit {
    /// As many as the provider gives.
    None,
    /// This many.
    Bytes(usize),
    /// This share of the provider's capacity, above 0 and up to 100.
    Percent(f64),
}

impl Limit {
    pub(crate) fn validate(self) -> Result<()> {
        match self {
            Self::Bytes(0) => Err(Error::setting("limit", "must be above 0; leave it out for no limit")),
            Self::Percent(share) if !(share > 0.0 && share <= 100.0) => {
                Err(Error::setting("limit", "must be above 0% and at most 100%"))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn bytes(self, provider: &ProviderInfo) -> Result<Option<usize>> {
        match (self, provider.capacity) {
            (Self::None, _) => Ok(None),
            (Self::Bytes(bytes), _) => Ok(Some(bytes)),
            (Self::Percent(share), Some(capacity)) => Ok(Some((capacity as f64 * share / 100.0) as usize)),
            (Self::Percent(_), None) => Err(Error::setting("limit", "is a share, but the provider's size is unknown")),
        }
    }
}

impl FromStr for Limit {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().strip_suffix('%') {
            Some(share) => {
                share.trim().parse().map(Self::Percent).map_err(|_| Error::input(format!("{text:?} is not a share")))
            }
            None if text.trim().eq_ignore_ascii_case("none") => Ok(Self::None),
            None => parse_size(text).map(Self::Bytes),
        }
    }
}

impl Codec<Limit> for Limit {
    fn read(value: &Value) -> Result<Self> {
        match value {
            Value::Text(text) => text.parse(),
            _ => value.to_size().map(Self::Bytes),
        }
    }

    fn show(limit: &Self) -> Value {
        match limit {
            Self::None => Value::Text("none".into()),
            Self::Bytes(bytes) => Size::show(bytes),
            Self::Percent(share) => Value::Text(format!("{share}%")),
        }
    }
}
