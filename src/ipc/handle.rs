//! The handle, as bytes and as text.

use crate::{Error, Result};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::{fmt, str::FromStr};

/// The last byte is the version of the handle and of the messages about it.
const MAGIC: [u8; 4] = *b"ump\x01";

/// Names a block to other processes of the same user on this machine. It holds no address and no descriptor.
///
/// It is 48 bytes, or 96 hexadecimal digits as text and in serde formats.
///
/// ```
/// # use umpool::{Buffer, Config, IpcHandle};
/// let pool = Config::parse("providers.ram = { kind = 'os', shared = true }\n[pools.main]")?.open_pool("main")?;
/// let buffer = Buffer::from_slice(&pool, b"hello")?;
/// let text = buffer.export()?.to_string();
///
/// // In any process:
/// let (block, mut seen) = (text.parse::<IpcHandle>()?.open()?, [0; 5]);
/// block.read(0, &mut seen)?;
/// assert_eq!(&seen, b"hello");
/// # Ok::<(), umpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct IpcHandle {
    /// Random, and the name of the exporter's socket.
    pub(super) exporter: [u8; 16],
    /// Never used twice by one exporter.
    pub(super) id: u64,
    pub(super) size: u64,
    pub(super) reach: u64,
}

fn damaged() -> Error {
    Error::argument("the handle is damaged, or is not one of this version of umpool")
}

impl IpcHandle {
    /// The length of `to_bytes`.
    pub const LEN: usize = 48;

    /// The block's size in bytes.
    pub fn size(&self) -> usize {
        self.size as usize
    }

    /// How many bytes an opener maps: the whole pages or chunk that hold the block, with its neighbours in them.
    pub fn reach(&self) -> usize {
        self.reach as usize
    }

    /// The handle, with a checksum.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let numbers = [self.id, self.size, self.reach].map(u64::to_le_bytes);
        let mut bytes = [0; Self::LEN];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[4..20].copy_from_slice(&self.exporter);
        bytes[20..44].copy_from_slice(numbers.as_flattened());
        let checksum = crc32fast::hash(&bytes[..44]);
        bytes[44..].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    /// Reads what `to_bytes` gave.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes: &[u8; Self::LEN] = bytes.try_into().map_err(|_| damaged())?;
        let number = |at: usize| u64::from_le_bytes(bytemuck::pod_read_unaligned(&bytes[at..at + 8]));
        let exporter = bytemuck::pod_read_unaligned(&bytes[4..20]);
        let handle = Self { exporter, id: number(20), size: number(28), reach: number(36) };
        if handle.to_bytes() == *bytes && handle.size <= handle.reach { Ok(handle) } else { Err(damaged()) }
    }
}

impl fmt::Display for IpcHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.to_bytes()))
    }
}

impl FromStr for IpcHandle {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut bytes = [0; Self::LEN];
        hex::decode_to_slice(text.trim(), &mut bytes).map_err(|_| damaged())?;
        Self::from_bytes(&bytes)
    }
}

impl Serialize for IpcHandle {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for IpcHandle {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
