//! Unix sockets that talk only to this user, carry descriptors, and are closed in a forked child.
//!
//! A child that kept them would make a dead exporter look alive, and a dead opener hold its blocks.

use crate::{Error, ErrorKind, Result};
use bytemuck::Pod;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, IoSlice, IoSliceMut, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout, socket_peercred};
use rustix::net::{self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer};
use rustix::net::{SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use std::cell::Cell;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{
    any::Any,
    collections::BTreeMap,
    time::{Duration, Instant},
};
use umpool_providers::fork::{Handlers, Origin};
use umpool_providers::{lock, sys};

/// Waking a thread takes longer than most answers, so each side looks for this long before it sleeps.
const EAGERNESS: Duration = Duration::from_micros(40);

/// What a forked child must not inherit.
struct Process {
    sockets: BTreeMap<RawFd, OwnedFd>,
    states: Vec<Arc<dyn Any + Send + Sync>>,
}

static PROCESS: Mutex<Process> = Mutex::new(Process { sockets: BTreeMap::new(), states: Vec::new() });

fn process() -> MutexGuard<'static, Process> {
    thread_local!(static FORKING: Cell<Option<MutexGuard<'static, Process>>> = const { Cell::new(None) });
    extern "C" fn before() {
        FORKING.set(Some(FORKING.take().unwrap_or_else(|| lock(&PROCESS))));
    }
    extern "C" fn parent() {
        FORKING.take();
    }
    extern "C" fn child() {
        let Some(mut process) = FORKING.take() else { return };
        process.sockets.clear();
        // Their locks may be held by threads that the child does not have.
        std::mem::forget(std::mem::take(&mut process.states));
    }
    static HANDLERS: Handlers = Handlers::new(before, parent, child);
    HANDLERS.register();
    lock(&PROCESS)
}

/// This process's one value of a type. A forked child starts with a new one.
pub(super) fn state<T: Any + Default + Send + Sync>() -> Arc<T> {
    let states = &mut process().states;
    let known = states.iter().find(|state| state.is::<T>()).and_then(|state| state.clone().downcast().ok());
    known.unwrap_or_else(|| {
        let new = Arc::<T>::default();
        states.push(new.clone());
        new
    })
}

fn failed(call: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| match errno {
        Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE => gone(),
        Errno::AGAIN => silent(),
        _ => sys::io_error(call, &errno.into()),
    }
}

pub(super) fn silent() -> Error {
    Error::new(ErrorKind::Unavailable, "the block's exporter does not answer")
}

fn left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now())
}

fn gone() -> Error {
    Error::new(ErrorKind::Unavailable, "the block's exporter has ended, or is on another machine or network namespace")
}

fn address(name: [u8; 16]) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("umpool-{}", hex::encode(name)).as_bytes()).map_err(failed("socket"))
}

/// `PROCESS` owns the descriptor.
pub(super) struct Socket {
    fd: RawFd,
    origin: Origin,
}

impl Socket {
    fn adopt(make: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        let (mut process, owned) = (process(), make()?);
        let fd = owned.as_raw_fd();
        process.sockets.insert(fd, owned);
        Ok(Self { fd, origin: Origin::here() })
    }

    fn new(flags: SocketFlags) -> Result<Self> {
        let flags = flags | SocketFlags::CLOEXEC;
        Self::adopt(|| {
            net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).map_err(failed("socket"))
        })
    }

    pub(super) fn fd(&self) -> Result<BorrowedFd<'_>> {
        if self.origin.is_forked() {
            return Err(Error::new(ErrorKind::Forked, "the block was opened by the parent; open its handle again"));
        }
        // SAFETY: in this process, only `drop` closes it.
        Ok(unsafe { BorrowedFd::borrow_raw(self.fd) })
    }

    fn require_own_user(self) -> Result<Self> {
        match socket_peercred(self.fd()?).map_err(failed("getsockopt"))?.uid == rustix::process::geteuid() {
            true => Ok(self),
            false => Err(Error::new(ErrorKind::Unavailable, "the block's exporter belongs to another user")),
        }
    }

    pub(super) fn listen(name: [u8; 16]) -> Result<Self> {
        let socket = Self::new(SocketFlags::NONBLOCK)?;
        net::bind(socket.fd()?, &address(name)?).map_err(failed("bind"))?;
        net::listen(socket.fd()?, 128).map_err(failed("listen")).map(|()| socket)
    }

    /// Waits for a connection.
    pub(super) fn accept(&self) -> Result<Self> {
        let fd = self.fd()?;
        retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::IN)], None)).map_err(failed("poll"))?;
        Self::adopt(|| net::accept_with(fd, SocketFlags::CLOEXEC).map_err(failed("accept")))?.require_own_user()
    }

    pub(super) fn connect(name: [u8; 16], deadline: Instant) -> Result<Self> {
        let (socket, address) = (Self::new(SocketFlags::empty())?, address(name)?);
        let fd = socket.fd()?;
        let connect = || {
            set_socket_timeout(fd, Timeout::Send, Some(left(deadline).max(Duration::from_micros(1))))?;
            net::connect(fd, &address)
        };
        retry_on_intr(connect).map_err(failed("connect"))?;
        socket.require_own_user()
    }

    /// Makes a call that does not wait, until the socket is ready for it or the deadline has passed.
    fn insist<T>(
        &self,
        (name, ready): (&'static str, PollFlags),
        deadline: Option<Instant>,
        mut call: impl FnMut(BorrowedFd<'_>) -> Result<T, Errno>,
    ) -> Result<T> {
        let (fd, began) = (self.fd()?, Instant::now());
        loop {
            match call(fd) {
                Err(Errno::AGAIN | Errno::INTR) if deadline.is_none_or(|deadline| Instant::now() < deadline) => {}
                result => return result.map_err(failed(name)),
            }
            if began.elapsed() < EAGERNESS {
                std::thread::yield_now();
                continue;
            }
            let time = deadline.and_then(|deadline| left(deadline).try_into().ok());
            match poll(&mut [PollFd::new(&fd, ready)], time.as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(failed("poll")(errno)),
            }
        }
    }

    pub(super) fn send(
        &self,
        message: &impl Pod,
        descriptor: Option<OwnedFd>,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let descriptor = descriptor.as_ref().map(AsFd::as_fd);
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, bytes) = (SendAncillaryBuffer::new(&mut space), [IoSlice::new(bytemuck::bytes_of(message))]);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        let flags = SendFlags::NOSIGNAL | SendFlags::DONTWAIT;
        self.insist(("sendmsg", PollFlags::OUT), deadline, |fd| net::sendmsg(fd, &bytes, &mut control, flags)).map(drop)
    }

    pub(super) fn receive<T: Pod>(&self, deadline: Option<Instant>) -> Result<(T, Option<OwnedFd>)> {
        let mut message = T::zeroed();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut bytes = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut message))];
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let received =
            self.insist(("recvmsg", PollFlags::IN), deadline, |fd| net::recvmsg(fd, &mut bytes, &mut control, flags))?;
        if received.flags.contains(net::ReturnFlags::CTRUNC) {
            return Err(failed("recvmsg")(Errno::MFILE));
        }
        let descriptor = control.drain().find_map(|extra| match extra {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        if received.bytes == size_of::<T>() { Ok((message, descriptor)) } else { Err(gone()) }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if self.fd().is_ok() {
            process().sockets.remove(&self.fd);
        }
    }
}
