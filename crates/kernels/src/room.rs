//! Memory for what a layer makes on its way.

use std::cell::RefCell;

thread_local! {
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// It goes back to its thread when dropped, so that the next layer needn't zero new memory.
pub(crate) struct Room(Vec<f32>);

impl Room {
    pub(crate) fn new() -> Self {
        Self(SPARE.with_borrow_mut(Vec::pop).unwrap_or_default())
    }

    /// `len` values, of which none is set. They begin a cache line.
    pub(crate) fn take(&mut self, len: usize) -> &mut [f32] {
        const LINE_VALUES: usize = 16;
        self.0.resize(self.0.len().max(len + LINE_VALUES), 0.0);
        let start = self.0.as_ptr().align_offset(LINE_VALUES * size_of::<f32>()) % LINE_VALUES;
        &mut self.0[start..][..len]
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| spare.push(std::mem::take(&mut self.0)));
    }
}
