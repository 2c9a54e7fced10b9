package reason

import "errors"

// codeError is a Code with a Reason String.
type codeError struct {
	code Code
	text string
}

func (e *codeError) Error() string { return e.text + ": " + e.code.Error() }
func (e *codeError) Unwrap() error { return e.code }

// New returns an error with a reason code and a text that says how to fix the
// problem. The text is sent to MQTT 5 clients, so it must contain nothing private;
// wrap the error to add details for the log.
func New(code Code, text string) error { return &codeError{code: code, text: text} }

type oversizeError struct{ error }

func (e oversizeError) Unwrap() error { return e.error }

// Oversize returns a QuotaExceeded error for a single message that exceeds a fixed
// limit. Unlike other QuotaExceeded errors, it is Permanent.
func Oversize(text string) error { return oversizeError{error: New(QuotaExceeded, text)} }

// Of returns the Code in err's chain. It returns Success if err is nil, and
// Unspecified if the chain has no Code, as after a failure of the bus.
func Of(err error) Code {
	if err == nil {
		return Success
	}
	if code, ok := errors.AsType[Code](err); ok {
		return code
	}
	return Unspecified
}

// Text returns the Reason String for err: the text that was passed to New, or else
// a fixed text for the code. It never reveals the text of any other error.
func Text(err error) string {
	if e, ok := errors.AsType[*codeError](err); ok {
		return e.text
	}
	switch code := Of(err); {
	case code == Unspecified:
		return "the message bus failed or is not ready; try again later"
	case code.Failed():
		return codeTable[code].name
	}
	return ""
}

// Permanent reports whether err rejects the message itself, so that no retry can
// succeed. A bus failure is not permanent, nor is QuotaExceeded unless it is from Oversize.
func Permanent(err error) bool {
	switch Of(err) {
	case TopicNameInvalid, TopicFilterInvalid, ImplementationSpecific, NotAuthorized,
		PayloadFormatInvalid, PacketTooLarge, WildcardsNotSupported,
		RetainNotSupported, QoSNotSupported, SharedNotSupported, SubscriptionIDsNotSupported:
		return true
	}
	_, oversize := errors.AsType[oversizeError](err)
	return oversize
}
