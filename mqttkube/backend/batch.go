package backend

import (
	"iter"
	"slices"
)

// BatchErrors is the result of Backend.Publish: nil if every message succeeded,
// and otherwise one entry for each message.
type BatchErrors []error

// FailAll returns the result of a batch in which every message failed with err.
func FailAll(batchSize int, err error) BatchErrors { return slices.Repeat(BatchErrors{err}, batchSize) }

// Set records that the message at index failed with err.
func (e *BatchErrors) Set(batchSize, index int, err error) {
	if *e == nil {
		*e = make(BatchErrors, batchSize)
	}
	(*e)[index] = err
}

// At returns the error of the message at index, or nil if it succeeded.
func (e BatchErrors) At(index int) error {
	if e == nil {
		return nil
	}
	return e[index]
}

// ByChannel splits batch into runs of consecutive messages that have the same
// channel, and yields each run with the index of its first message.
func ByChannel(batch []Message) iter.Seq2[int, []Message] {
	return func(yield func(int, []Message) bool) {
		for start := 0; start < len(batch); {
			end := start + 1
			for end < len(batch) && batch[end].Channel == batch[start].Channel {
				end++
			}
			if !yield(start, batch[start:end:end]) {
				return
			}
			start = end
		}
	}
}
