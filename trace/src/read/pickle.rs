//! Reads the data in a pickle of protocol 2 to 5. There is no code here that could import, call or build an object.
//!
//! Containers live in one table and values refer to them by number, so shared ones cost nothing and nothing recurses.

use std::collections::HashMap;
use std::io::Read;

const MAX_VALUES: usize = 100_000_000;
/// Memory stays in proportion to a snapshot's records, which are its entries, segments and blocks: it may have this many
/// values, and this many for each. One with 200 frames that it shares with no other has nearly as many.
const FREE_VALUES: usize = 2_000_000;
const VALUES_OF_A_RECORD: usize = 2048;
/// A pickle is read only about this far ahead, so that a refusal comes before the rest is decompressed.
const READ_AHEAD: usize = 64 << 10;
const MAX_DEPTH: u8 = 32;
/// Keys are found by a scan, and a snapshot's dicts have a dozen.
const MAX_KEYS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Value {
    /// None, a float, or an integer that is negative or above 64 bits.
    Other,
    /// In halves, which keeps a value at 12 bytes.
    Number([u32; 2]),
    /// The start and length of its bytes in the pickle.
    Text(u32, u32),
    /// A list, tuple or set.
    List(u32),
    /// Keys and values in turn.
    Dict(u32),
}

#[derive(Default)]
pub(super) struct Pickle<'a> {
    input: Option<&'a mut dyn Read>,
    /// Why that could not be read.
    failure: Option<std::io::Error>,
    bytes: Vec<u8>,
    position: usize,
    containers: Vec<Vec<Value>>,
    depths: Vec<u8>,
    are_records: Vec<bool>,
    stack: Vec<Value>,
    marks: Vec<usize>,
    /// Python numbers its memo in order. `odd_memo` takes any other numbering.
    memo: Vec<Value>,
    odd_memo: HashMap<usize, Value>,
    values: usize,
    /// The values that its records so far allow, beyond the free ones.
    earned: usize,
}

type Step<T = ()> = Result<T, &'static str>;
const DAMAGED: &str = "the pickle is damaged";

fn number(value: u64) -> Value {
    Value::Number([value as u32, (value >> 32) as u32])
}

impl<'a> Pickle<'a> {
    /// Gives the pickle and its top value.
    pub(super) fn read(input: &'a mut dyn Read) -> Result<(Self, Value), String> {
        let mut pickle = Self { input: Some(input), ..Self::default() };
        loop {
            let (start, step) = (pickle.position, pickle.step());
            let explain = |why| pickle.failure.take().map_or(format!("byte {start}: {why}"), |error| error.to_string());
            if let Some(top) = step.map_err(explain)? {
                return Ok((pickle, top));
            }
        }
    }

    pub(super) fn list(&self, value: Value) -> Option<&[Value]> {
        if let Value::List(id) = value { Some(&self.containers[id as usize]) } else { None }
    }

    pub(super) fn text(&self, value: Value) -> Option<&[u8]> {
        if let Value::Text(start, len) = value { Some(&self.bytes[start as usize..][..len as usize]) } else { None }
    }

    pub(super) fn get(&self, dict: Value, key: &str) -> Option<Value> {
        let Value::Dict(id) = dict else { return None };
        let mut pairs = self.containers[id as usize].chunks_exact(2);
        pairs.rfind(|pair| self.text(pair[0]) == Some(key.as_bytes())).map(|pair| pair[1])
    }

    pub(super) fn number_at(&self, dict: Value, key: &str) -> Option<u64> {
        let Value::Number([low, high]) = self.get(dict, key)? else { return None };
        Some(u64::from(high) << 32 | u64::from(low))
    }

    pub(super) fn text_at(&self, dict: Value, key: &str) -> Option<&[u8]> {
        self.text(self.get(dict, key)?)
    }

    /// Empty if the key is absent or not a list.
    pub(super) fn list_at(&self, dict: Value, key: &str) -> &[Value] {
        self.get(dict, key).and_then(|value| self.list(value)).unwrap_or_default()
    }

    fn take(&mut self, len: usize) -> Step<&[u8]> {
        if let Some(missing @ 1..) = len.checked_sub(self.bytes.len() - self.position) {
            self.read_more(missing)?;
        }
        let taken = self.bytes[self.position..].get(..len).ok_or("the pickle is cut off")?;
        self.position += len;
        Ok(taken)
    }

    #[cold]
    fn read_more(&mut self, mut missing: usize) -> Step {
        while missing > 0 {
            let mut piece = self.input.as_mut().ok_or(DAMAGED)?.take(READ_AHEAD as u64);
            match piece.read_to_end(&mut self.bytes).map_err(|error| self.failure = Some(error)) {
                Ok(count @ 1..) => missing -= count.min(missing),
                _ => return Err("the pickle is cut off"),
            }
            // Long strings take memory too.
            self.check(self.bytes.len() / 64)?;
        }
        Ok(())
    }

    fn unsigned(&mut self, width: usize) -> Step<usize> {
        Ok(self.take(width)?.iter().rfold(0, |sum, &byte| sum << 8 | byte as usize))
    }

    fn signed(&mut self, len: usize) -> Step<Value> {
        let bytes = self.take(len)?;
        let is_plain = bytes.last() < Some(&0x80) && bytes.iter().skip(8).all(|&byte| byte == 0);
        Ok(if is_plain { number(bytes.iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte))) } else { Value::Other })
    }

    fn string(&mut self, width: usize) -> Step<Value> {
        let len = self.unsigned(width)?;
        self.take(len)?;
        let end = u32::try_from(self.position).or(Err("a pickle may be at most 4 GiB"))?;
        Ok(Value::Text(end - len as u32, len as u32))
    }

    fn count(&mut self, values: usize) -> Step {
        self.values += values;
        self.check(self.values)
    }

    fn check(&self, values: usize) -> Step {
        match values {
            _ if values > MAX_VALUES => Err("a snapshot may hold at most 100 million values"),
            _ if values > FREE_VALUES + self.earned => {
                Err("the pickle has millions of values, and too few entries to be a memory snapshot")
            }
            _ => Ok(()),
        }
    }

    fn mark(&mut self) -> Step<usize> {
        self.marks.pop().filter(|&mark| mark <= self.stack.len()).ok_or(DAMAGED)
    }

    fn last(&self, count: usize) -> Step<usize> {
        self.stack.len().checked_sub(count).ok_or(DAMAGED)
    }

    /// Moves the stack from `start` on into a container.
    fn fill(&mut self, target: Value, start: usize) -> Step<Value> {
        let id = |value: &Value| if let Value::List(id) | Value::Dict(id) = *value { Some(id as usize) } else { None };
        let (container, added) = (id(&target).ok_or(DAMAGED)?, &self.stack[start..]);
        let below = added.iter().filter_map(id).map(|inner| self.depths[inner]).max().unwrap_or(0);
        self.depths[container] = self.depths[container].max(below + 1);
        // A list may name a record that it has already.
        self.earned += added.iter().filter_map(id).filter(|&inner| self.are_records[inner]).count();
        let is_its_key = |&key: &Value| matches!(self.text(key), Some(b"action" | b"size" | b"total_size"));
        if matches!(target, Value::Dict(_)) && !self.are_records[container] && added.iter().step_by(2).any(is_its_key) {
            (self.are_records[container], self.earned) = (true, self.earned + VALUES_OF_A_RECORD);
        }
        let items = &mut self.containers[container];
        items.extend(self.stack.drain(start..));
        match target {
            _ if below >= MAX_DEPTH => Err("a snapshot may nest at most 32 deep"),
            Value::Dict(_) if items.len() % 2 == 1 => Err(DAMAGED),
            Value::Dict(_) if items.len() > 2 * MAX_KEYS => Err("a dict in a snapshot may have at most 256 keys"),
            _ => Ok(target),
        }
    }

    fn container(&mut self, kind: fn(u32) -> Value, start: usize) -> Step<Value> {
        self.count(2)?;
        self.containers.push(Vec::new());
        self.depths.push(0);
        self.are_records.push(false);
        self.fill(kind(self.depths.len() as u32 - 1), start)
    }

    fn extend(&mut self, start: usize) -> Step {
        self.fill(self.stack[start.checked_sub(1).ok_or(DAMAGED)?], start).map(drop)
    }

    fn remember(&mut self, index: usize) -> Step {
        let top = self.stack[self.last(1)?];
        match index.cmp(&self.memo.len()) {
            std::cmp::Ordering::Less => self.memo[index] = top,
            std::cmp::Ordering::Equal => self.memo.push(top),
            std::cmp::Ordering::Greater => drop(self.odd_memo.insert(index, top)),
        }
        self.count(1)
    }

    fn recall(&mut self, width: usize) -> Step<Value> {
        let index = self.unsigned(width)?;
        self.memo.get(index).or_else(|| self.odd_memo.get(&index)).copied().ok_or(DAMAGED)
    }

    /// The value that an instruction pushes, if it is one of those.
    fn pushed_by(&mut self, code: u8) -> Step<Option<Value>> {
        Ok(Some(match code {
            b'N' => Value::Other,
            b'G' => self.take(8).map(|_| Value::Other)?,
            0x88 | 0x89 => number((code == 0x88).into()),
            b'K' => number(self.unsigned(1)? as u64),
            b'M' => number(self.unsigned(2)? as u64),
            b'J' => self.signed(4)?,
            0x8a => self.unsigned(1).and_then(|len| self.signed(len))?,
            0x8b => self.unsigned(4).and_then(|len| self.signed(len))?,
            0x8c | b'C' | b'U' => self.string(1)?,
            b'X' | b'B' | b'T' => self.string(4)?,
            0x8d | 0x8e | 0x96 => self.string(8)?,
            b']' | b')' | 0x8f => self.container(Value::List, self.stack.len())?,
            b'}' => self.container(Value::Dict, self.stack.len())?,
            0x85..=0x87 => self.container(Value::List, self.last(code as usize - 0x84)?)?,
            b't' | b'l' | 0x91 => self.mark().and_then(|start| self.container(Value::List, start))?,
            b'd' => self.mark().and_then(|start| self.container(Value::Dict, start))?,
            b'h' => self.recall(1)?,
            b'j' => self.recall(4)?,
            b'2' => self.stack[self.last(1)?],
            _ => return Ok(None),
        }))
    }

    /// Runs one instruction, and gives the top value after the last.
    fn step(&mut self) -> Step<Option<Value>> {
        let code = self.take(1)?[0];
        if let Some(value) = self.pushed_by(code)? {
            self.stack.push(value);
            return self.count(1).map(|()| None);
        }
        match code {
            b'.' => return self.stack.pop().ok_or(DAMAGED).map(Some),
            0x80 if self.take(1)?[0] > 5 => return Err("the pickle's protocol is newer than 5"),
            0x80 => {}
            0x95 => drop(self.take(8)?),
            b'(' if self.marks.len() == MAX_DEPTH as usize => return Err("a snapshot may nest at most 32 deep"),
            b'(' => self.marks.push(self.stack.len()),
            b'a' => self.extend(self.last(1)?)?,
            b's' => self.extend(self.last(2)?)?,
            b'e' | b'u' | 0x90 => self.mark().and_then(|start| self.extend(start))?,
            0x94 => self.remember(self.memo.len() + self.odd_memo.len())?,
            b'q' => self.unsigned(1).and_then(|index| self.remember(index))?,
            b'r' => self.unsigned(4).and_then(|index| self.remember(index))?,
            b'0' => self.stack.truncate(self.last(1)?),
            b'1' => self.mark().map(|start| self.stack.truncate(start))?,
            b'c' | b'R' | b'b' | b'i' | b'o' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                return Err("the pickle asks to run code, which no memory snapshot does; nothing was run");
            }
            _ => return Err(DAMAGED),
        }
        Ok(None)
    }
}
