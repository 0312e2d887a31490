//! An opener's connection to one exporter. Its threads take turns at it, and none waits past its deadline.

use super::IpcHandle;
use super::pulse::Pulse;
use super::socket::{self, Socket};
use super::wire::{self, Reply, Request};
use crate::{Error, ErrorKind, Result};
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use umpool_providers::lock;

/// A little under the ten seconds that are promised.
const PATIENCE: Duration = Duration::from_millis(9800);

pub(super) fn deadline() -> Instant {
    Instant::now() + PATIENCE
}

pub(super) struct Connection {
    socket: Socket,
    /// Set by the first turn.
    pulse: OnceLock<Option<Pulse>>,
    /// The number of the last request, unless a turn has it.
    last_request: Mutex<Option<u64>>,
    is_vacant: Condvar,
    /// Whether the turn's thread has had its reply, and so is not waiting for the exporter. Mapping may start a driver.
    is_answered: AtomicBool,
}

/// The right to use the connection.
pub(super) struct Turn<'a> {
    connection: &'a Connection,
    last_request: u64,
    deadline: Instant,
}

impl Connection {
    pub(super) fn open(exporter: [u8; 16], deadline: Instant) -> Result<Self> {
        let (socket, (pulse, is_vacant, is_answered)) = (Socket::connect(exporter, deadline)?, Default::default());
        Ok(Self { socket, pulse, last_request: Mutex::new(Some(0)), is_vacant, is_answered })
    }

    /// An error in a forked child.
    pub(super) fn check_process(&self) -> Result<()> {
        self.socket.fd().map(drop)
    }

    /// While this stays the same, the exporter lives and has freed no block that is open.
    pub(super) fn frees(&self) -> Option<u64> {
        self.pulse.get()?.as_ref()?.read()
    }

    pub(super) fn turn(&self, mut until: Instant) -> Result<Turn<'_>> {
        let mut vacancy = self.check_process().map(|()| lock(&self.last_request))?;
        loop {
            if let Some(last_request) = vacancy.take() {
                self.is_answered.store(false, SeqCst);
                return Ok(Turn { connection: self, last_request, deadline: until });
            } else if self.is_answered.load(SeqCst) {
                until = deadline();
            }
            let left = until.checked_duration_since(Instant::now()).ok_or_else(socket::silent)?;
            vacancy = self.is_vacant.wait_timeout(vacancy, left).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    /// Sends a request whose reply nobody waits for.
    pub(super) fn tell(&self, verb: u32, handle: &IpcHandle) {
        let _ = self.socket.send(
            &Request { number: 0, verb, piece: 0, handle: handle.to_bytes() },
            None,
            Some(Instant::now()),
        );
    }
}

impl Turn<'_> {
    pub(super) fn ask(&mut self, verb: u32, handle: &IpcHandle, piece: u32) -> Result<(Reply, Option<OwnedFd>)> {
        let Connection { socket, is_answered, .. } = self.connection;
        is_answered.store(false, SeqCst);
        self.last_request += 1;
        let request = Request { number: self.last_request, verb, piece, handle: handle.to_bytes() };
        socket.send(&request, None, Some(self.deadline))?;
        let (reply, descriptor) = loop {
            let (reply, descriptor) = socket.receive::<Reply>(Some(self.deadline))?;
            if reply.number == request.number {
                break (reply, descriptor);
            }
        };
        // The exporter answers, so a block of many pieces gets more time.
        self.deadline = deadline();
        is_answered.store(true, SeqCst);
        match reply.status {
            wire::DONE => Ok((reply, descriptor)),
            wire::STALE => Err(Error::new(ErrorKind::InvalidPointer, "the handle is stale: its block was freed")),
            _ => Err(Error::native(ErrorKind::Native, "export", reply.code, "it failed in the exporter")),
        }
    }

    /// The same as `Connection::frees`, once it has asked for the pulse.
    pub(super) fn frees(&mut self, handle: &IpcHandle) -> Result<Option<u64>> {
        if self.connection.pulse.get().is_none() {
            let file = match self.ask(wire::PULSE, handle, 0) {
                Err(error) if error.kind() == ErrorKind::InvalidPointer => None,
                answer => answer?.1,
            };
            self.connection.pulse.get_or_init(|| Pulse::map(file?).ok());
        }
        Ok(self.connection.frees())
    }

    /// Ends one `OPEN`. An exporter that has gone holds nothing, and one that is stopped reads this when it goes on.
    pub(super) fn close(&mut self, handle: &IpcHandle) {
        let _ = self.ask(wire::CLOSE, handle, 0);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *lock(&self.connection.last_request) = Some(self.last_request);
        self.connection.is_vacant.notify_one();
    }
}
