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
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::{any::Any, collections::BTreeMap, time::Duration};
use umpool_providers::fork::{Origin, at_fork};
use umpool_providers::{lock, sys};

const PATIENCE: Duration = Duration::from_secs(10);

/// What a forked child must not inherit.
struct Process {
    sockets: BTreeMap<RawFd, OwnedFd>,
    states: Vec<Arc<dyn Any + Send + Sync>>,
}

static PROCESS: Mutex<Process> = Mutex::new(Process { sockets: BTreeMap::new(), states: Vec::new() });

fn process() -> MutexGuard<'static, Process> {
    thread_local!(static FORKING: Cell<Option<MutexGuard<'static, Process>>> = const { Cell::new(None) });
    extern "C" fn before() {
        FORKING.set(Some(lock(&PROCESS)));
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
    static HANDLERS: Once = Once::new();
    HANDLERS.call_once(|| at_fork(before, parent, child));
    lock(&PROCESS)
}

/// This process's one value of a type. A forked child starts with a new one.
pub(super) fn state<T: Any + Default + Send + Sync>() -> Arc<T> {
    let states = &mut process().states;
    let known = states.iter().find_map(|state| state.clone().downcast().ok());
    known.unwrap_or_else(|| {
        let new = Arc::<T>::default();
        states.push(new.clone());
        new
    })
}

fn failed(call: &'static str) -> impl Fn(Errno) -> Error {
    move |errno| match errno {
        Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE => gone(),
        Errno::AGAIN => Error::new(ErrorKind::Unavailable, "the block's exporter does not answer"),
        _ => sys::io_error(call, &errno.into()),
    }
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

    pub(super) fn connect(name: [u8; 16]) -> Result<Self> {
        let (socket, address) = (Self::new(SocketFlags::empty())?, address(name)?);
        let fd = socket.fd()?;
        for way in [Timeout::Send, Timeout::Recv] {
            set_socket_timeout(fd, way, Some(PATIENCE)).map_err(failed("setsockopt"))?;
        }
        retry_on_intr(|| net::connect(fd, &address)).map_err(failed("connect"))?;
        socket.require_own_user()
    }

    pub(super) fn send(&self, message: &impl Pod, descriptor: Option<OwnedFd>) -> Result<()> {
        let (fd, descriptor) = (self.fd()?, descriptor.as_ref().map(AsFd::as_fd));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, bytes) = (SendAncillaryBuffer::new(&mut space), [IoSlice::new(bytemuck::bytes_of(message))]);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        retry_on_intr(|| net::sendmsg(fd, &bytes, &mut control, SendFlags::NOSIGNAL))
            .map(drop)
            .map_err(failed("sendmsg"))
    }

    pub(super) fn receive<T: Pod>(&self) -> Result<(T, Option<OwnedFd>)> {
        let (fd, mut message) = (self.fd()?, T::zeroed());
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut bytes = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut message))];
        let received = retry_on_intr(|| net::recvmsg(fd, &mut bytes, &mut control, RecvFlags::CMSG_CLOEXEC));
        let received = received.map_err(failed("recvmsg"))?;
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
