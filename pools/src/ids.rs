//! Typed indices, and a table that hands them out.

pub(crate) trait Id: Copy {
    fn at(index: usize) -> Self;
    fn index(self) -> usize;
}

/// Declares an index type for each name.
macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        pub(crate) struct $name(u32);

        impl $crate::ids::Id for $name {
            #[inline(always)]
            fn at(index: usize) -> Self {
                Self(index as u32)
            }

            #[inline(always)]
            fn index(self) -> usize {
                self.0 as usize
            }
        }
    )+};
}
pub(crate) use ids;

/// Records whose ids are used again. A vacant id has the default record.
pub(crate) struct Table<I, T> {
    records: Vec<T>,
    vacant: Vec<I>,
}

impl<I: Id, T: Default> Table<I, T> {
    pub(crate) fn new() -> Self {
        Self { records: Vec::new(), vacant: Vec::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.records.len() - self.vacant.len()
    }

    /// Every id so far, vacant or not.
    pub(crate) fn ids(&self) -> impl ExactSizeIterator<Item = I> + use<I, T> {
        (0..self.records.len()).map(I::at)
    }

    /// The id after `id`, for a walk that goes round the table a few records at a time.
    pub(crate) fn after(&self, id: I) -> I {
        I::at((id.index() + 1) % self.records.len().max(1))
    }

    pub(crate) fn insert(&mut self, record: T) -> I {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.records.push(T::default());
            I::at(self.records.len() - 1)
        });
        self[id] = record;
        id
    }

    pub(crate) fn remove(&mut self, id: I) -> T {
        self.vacant.push(id);
        std::mem::take(&mut self[id])
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&*self.records)
    }
}

impl<I: Id, T: Default> Default for Table<I, T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<I: Id, T> std::ops::Index<I> for Table<I, T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: I) -> &T {
        &self.records[id.index()]
    }
}

impl<I: Id, T> std::ops::IndexMut<I> for Table<I, T> {
    #[inline(always)]
    fn index_mut(&mut self, id: I) -> &mut T {
        &mut self.records[id.index()]
    }
}
