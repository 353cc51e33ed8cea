"""One `gradscope trace`: joins launching, capture, diagnosis and rendering across the run's processes."""
