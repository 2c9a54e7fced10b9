//go:build unix

package main

import (
	"fmt"
	"io"
	"text/tabwriter"
)

func (r *soakRun) writeReport(output io.Writer) {
	table := tabwriter.NewWriter(output, 0, 0, 2, ' ', 0)
	defer table.Flush()

	fmt.Fprintf(table, "\n== %s ==\n\nFault\tCount\n", r.topology)
	faultCount := 0
	for _, f := range r.faults {
		fmt.Fprintf(table, "%s\t%d\n", f.name, f.count)
		faultCount += f.count
	}
	fmt.Fprintf(table, "total\t%d\n", faultCount)

	fmt.Fprint(table, "\nTopic\tReceiver\tSent\tAcknowledged\tRefused\tDelivered\tRedelivered\tFailure responses\tSession lost\t",
		"Lost\tOut of order\tDuplicated\n")
	for _, l := range r.ledgers {
		for _, receiver := range l.receivers {
			s := l.summarize(receiver)
			fmt.Fprintf(table, "%s\t%s\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%s\t%s\t%s\n", l.topic, receiver.name,
				s.sent, s.acknowledged, s.refused, s.delivered, s.redelivered, s.failed, s.sessionLost,
				formatViolations(receiver.complete, s.missing), formatViolations(receiver.ordered, s.outOfOrder),
				formatViolations(receiver.noDuplicates, s.duplicated))
		}
	}

	fmt.Fprint(table, "\nProcess, before and after\tGoroutines\tDescriptors\tHeap in KiB\tSessions\n")
	for _, p := range r.processes {
		before, after := p.usageBefore, p.usageAfter
		fmt.Fprintf(table, "%s\t%d, %d\t%d, %d\t%d, %d\t%d, %d\n", p.name, before.goroutines, after.goroutines,
			before.descriptors, after.descriptors, before.heapBytes>>10, after.heapBytes>>10, before.sessions, after.sessions)
	}
}

// formatViolations returns the number of sequences, or a dash if the receiver does not have the guarantee.
func formatViolations(guaranteed bool, sequences []int) string {
	if !guaranteed {
		return "-"
	}
	return fmt.Sprint(len(sequences))
}
