//! `ProviderParams`, the one road to a built-in provider.

use crate::settings::{Plain, Size};
use crate::{DriverContext, Error, MemoryKind, ProviderKind, Region, Result};

/// NUMA nodes are numbered below this.
pub(crate) const MAX_NODES: u32 = 1024;

crate::choices! {
    /// Whether OS memory uses 2 MiB pages.
    pub enum HugePages {
        /// Never.
        Off = "off",
        /// Where the kernel can, in chunks of 2 MiB or more.
        Transparent = "transparent",
        /// Always, from the pages set aside by `vm.nr_hugepages`.
        Reserved = "reserved",
    }
}

crate::choices! {
    /// How OS memory is placed on NUMA nodes.
    pub enum NumaPolicy {
        /// As the process's own policy says.
        Default = "default",
        /// Only on the given nodes.
        Bind = "bind",
        /// On the first given node while it has room.
        Preferred = "preferred",
        /// Page by page across the given nodes.
        Interleave = "interleave",
    }
}

crate::choices! {
    /// How NUMA nodes are chosen, from what the system reports of them. Nodes that tie are all chosen.
    pub enum NumaBy {
        /// They are the ones in `numa_nodes`.
        List = "list",
        /// The most memory.
        Capacity = "capacity",
        /// The highest read bandwidth.
        Bandwidth = "bandwidth",
        /// The lowest read latency.
        Latency = "latency",
    }
}

/// Describes a provider. A setting that does not apply to the kind is an error.
///
/// ```
/// # use umpool_providers::{ProviderKind, ProviderParams};
/// let device = ProviderParams::new(ProviderKind::Sim).size(16 << 30).build()?;
/// assert_eq!(device.info().capacity, Some(16 << 30));
/// # Ok::<(), umpool_providers::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct ProviderParams {
    kind: ProviderKind,
    pub(crate) values: Values,
    pub(crate) context: Option<DriverContext>,
    pub(crate) region: Option<Region>,
}

crate::settings! {
    ProviderParams(ProviderKind) {
        /// For CUDA: `Device` (the default), `Host` or `Managed`. For OpenCL: `Coarse` (the default) or `Fine`.
        memory: MemoryKind as Plain = MemoryKind::Device, for Cuda | OpenCl;
        /// The device's index, as `umpool devices` lists it; with a context, its place in that context.
        device: u32 as Plain = 0, for Cuda | OpenCl | Sim;
        /// Pinned memory counts as pinned in every CUDA context. On by default.
        portable: bool as Plain = true, for Cuda;
        /// Pinned memory is mapped for kernels. On by default.
        mapped: bool as Plain = true, for Cuda;
        /// Pinned memory is write-combined: quicker to send, very slow for the host to read.
        write_combined: bool as Plain = false, for Cuda;
        /// The simulated device's size, 80 GiB by default; or that of a fixed provider that is given no region.
        size: usize as Size = 80 << 30, for Sim | Fixed;
        /// The file, whose contents are overwritten; or a folder, for a file that has no name and leaves no trace.
        path: String as Plain = String::new(), for File;
        /// Whether blocks can be exported to other processes. Off by default.
        shared: bool as Plain = false, for Os;
        /// Whether to use 2 MiB pages; `Transparent` by default.
        huge_pages: HugePages as Plain = HugePages::Transparent, for Os;
        /// How to place memory on NUMA nodes.
        numa: NumaPolicy as Plain = NumaPolicy::Default, for Os;
        /// The nodes for `numa`; all nodes with memory if empty.
        numa_nodes: Vec<u32> as Plain = Vec::new(), for Os;
        /// Chooses the nodes for `numa` by a property, in place of `numa_nodes`.
        numa_by: NumaBy as Plain = NumaBy::List, for Os;
    }
}

impl ProviderParams {
    /// A provider of this kind with every setting at its default.
    pub fn new(kind: ProviderKind) -> Self {
        let mut values = Values::default();
        match kind {
            ProviderKind::OpenCl => values.memory = MemoryKind::Coarse,
            ProviderKind::Os => values.memory = MemoryKind::System,
            ProviderKind::File => (values.memory, values.shared) = (MemoryKind::Shared, true),
            ProviderKind::Fixed => (values.memory, values.size) = (MemoryKind::System, 0),
            ProviderKind::Cuda | ProviderKind::Sim => {}
        }
        Self { kind, values, context: None, region: None }
    }

    /// Uses this context instead of the device's shared one.
    #[must_use]
    pub fn context(mut self, context: DriverContext) -> Self {
        self.context = Some(context);
        self
    }

    /// Gives a fixed provider its memory.
    #[must_use]
    pub fn region(mut self, region: Region) -> Self {
        self.region = Some(region);
        self
    }

    /// The kind given to `new`.
    pub fn kind(&self) -> ProviderKind {
        self.kind
    }

    /// The kind of memory that the provider will give.
    pub fn memory_kind(&self) -> MemoryKind {
        match &self.region {
            Some(region) => region.0.info().memory,
            None if self.values.shared => MemoryKind::Shared,
            None => self.values.memory,
        }
    }

    #[doc(hidden)]
    pub fn size_setting(&self) -> usize {
        self.values.size
    }

    /// Checks the settings without touching a driver or device.
    pub fn validate(&self) -> Result<()> {
        use MemoryKind::{Coarse, Device, Fine, Host, Managed};
        self.check_keys()?;
        let values = &self.values;
        match (self.kind, values.memory) {
            (ProviderKind::Cuda, memory) if ![Device, Host, Managed].contains(&memory) => {
                return Err(Error::setting("memory", "must be device, host or managed for kind cuda"));
            }
            (ProviderKind::OpenCl, memory) if ![Coarse, Fine].contains(&memory) => {
                return Err(Error::setting("memory", "must be coarse or fine for kind opencl"));
            }
            _ => {}
        }
        let pinned_flags =
            [("portable", !values.portable), ("mapped", !values.mapped), ("write_combined", values.write_combined)];
        if let Some((key, _)) = pinned_flags.into_iter().find(|(_, changed)| *changed && values.memory != Host) {
            return Err(Error::setting(key, "applies only with memory = \"host\""));
        }
        if values.size == 0 && self.region.is_none() {
            return Err(Error::setting("size", "must be set, and above 0"));
        } else if self.region.is_some() && self.kind != ProviderKind::Fixed {
            return Err(Error::argument("only a fixed provider takes a region"));
        } else if self.kind == ProviderKind::File && values.path.is_empty() {
            return Err(Error::setting("path", "must name a file or a folder"));
        }
        if values.numa_by != NumaBy::List && (values.numa == NumaPolicy::Default || !values.numa_nodes.is_empty()) {
            let why = "needs numa = \"bind\", \"preferred\" or \"interleave\", and no `numa_nodes`";
            return Err(Error::setting("numa_by", why));
        }
        if values.numa == NumaPolicy::Default && !values.numa_nodes.is_empty() {
            return Err(Error::setting("numa_nodes", "needs numa = \"bind\", \"preferred\" or \"interleave\""));
        }
        if values.numa_nodes.iter().any(|&node| node >= MAX_NODES) {
            return Err(Error::setting("numa_nodes", format_args!("must be below {}", MAX_NODES)));
        }
        match &self.context {
            Some(context) if context.kind() != self.kind => {
                Err(Error::argument(format!("a {} context cannot serve a {} provider", context.kind(), self.kind)))
            }
            _ => Ok(()),
        }
    }
}
