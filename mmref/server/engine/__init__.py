"""Prefill and decode: one scheduler, one page table and one forward pass serve both."""
