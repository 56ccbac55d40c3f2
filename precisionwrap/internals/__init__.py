"""torch's private names, what differs between its versions, module trees and nested containers."""
