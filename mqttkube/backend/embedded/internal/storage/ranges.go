package storage

import (
	"math"
	"slices"
	"sort"
)

// Range is the sequences from First to Last, inclusive.
type Range struct{ First, Last uint64 }

// Len returns the number of sequences in r.
func (r Range) Len() uint64 { return r.Last - r.First + 1 }

// RangeSet is a set of sequences, as ascending ranges that neither overlap nor are
// adjacent. Its size depends on the number of gaps, not on the number of sequences.
type RangeSet []Range

// findIndex returns the index of the first range that ends at or after sequence.
func (s RangeSet) findIndex(sequence uint64) int {
	return sort.Search(len(s), func(i int) bool { return s[i].Last >= sequence })
}

func (s RangeSet) contains(r Range) bool {
	i := s.findIndex(r.Last)
	return i < len(s) && s[i].First <= r.First
}

// Add adds the sequences from first to last.
func (s *RangeSet) Add(first, last uint64) {
	start := s.findIndex(first - 1)
	end := start
	for ; end < len(*s) && (*s)[end].First <= last+1; end++ {
		first = min(first, (*s)[end].First)
		last = max(last, (*s)[end].Last)
	}
	*s = slices.Replace(*s, start, end, Range{First: first, Last: last})
}

// AddAll adds the sequences of other.
func (s *RangeSet) AddAll(other RangeSet) {
	for _, r := range other {
		s.Add(r.First, r.Last)
	}
}

// Remove removes a sequence that is in the set.
func (s *RangeSet) Remove(sequence uint64) {
	i := s.findIndex(sequence)
	old := (*s)[i]
	remaining := make([]Range, 0, 2)
	if old.First < sequence {
		remaining = append(remaining, Range{First: old.First, Last: sequence - 1})
	}
	if sequence < old.Last {
		remaining = append(remaining, Range{First: sequence + 1, Last: old.Last})
	}
	*s = slices.Replace(*s, i, i+1, remaining...)
}

// FirstGap returns the lowest range of sequences, counting from 1, that are not in the set.
func (s RangeSet) FirstGap() Range {
	gap := Range{First: 1, Last: math.MaxUint64}
	if len(s) > 0 && s[0].First == 1 {
		gap.First = s[0].Last + 1
		s = s[1:]
	}
	if len(s) > 0 {
		gap.Last = s[0].First - 1
	}
	return gap
}
